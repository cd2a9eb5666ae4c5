"""The agent: one loop that asks the core what to do, and parts that do it and report back."""
