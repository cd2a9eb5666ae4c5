"""The patches that run in the job's own processes: its drivers and workers."""
