"""Being a voter: the vote file, and calls to the other voters."""
