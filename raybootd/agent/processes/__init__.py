"""The keeper's children: Ray, the command, sidecars and the log copier."""
