"""What the core, the agent's parts and other agents tell each other."""
