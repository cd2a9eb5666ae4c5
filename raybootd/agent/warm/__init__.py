"""Warm starts: which twins this node keeps, and which start gets one. `patches.job.warm` runs inside them."""
