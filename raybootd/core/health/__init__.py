"""Findings and quarantines, on the node and on the head."""
