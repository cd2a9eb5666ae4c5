"""Warm starts: what the job's actors import, the twins that this node keeps for them, and who gets one."""
