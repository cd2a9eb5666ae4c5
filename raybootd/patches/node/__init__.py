"""The patches that run in `ray start` and in Ray's own daemons, and never in the job's processes."""
