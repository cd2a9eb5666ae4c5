"""The work on a Ray cluster: reading it, ending it, and keeping it from waiting on a host that is gone."""
