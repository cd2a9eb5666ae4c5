"""Who is head: votes, and changes of the voters."""
