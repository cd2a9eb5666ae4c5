"""Faults on their way to the head, blame, and the history."""
