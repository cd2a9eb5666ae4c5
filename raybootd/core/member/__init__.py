"""This node as a member: its link to the head, its readiness, and its shutting down."""
