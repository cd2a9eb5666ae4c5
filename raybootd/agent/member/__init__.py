"""Being a member: finding the head, polling it, probing it, and relaying to its Ray."""
