"""The agent's HTTP routes and metrics."""
