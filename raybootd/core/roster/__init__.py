"""The head's list of members: who they are, who is in use, who has gone, and how that is put in words."""
