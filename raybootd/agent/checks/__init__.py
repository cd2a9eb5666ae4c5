"""Checks of this host, and the user's probes."""
