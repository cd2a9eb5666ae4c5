"""Which Rays should run on this node, and one Ray's life."""
