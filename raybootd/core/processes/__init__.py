"""The one supervisor of the keeper's children; set-up lines, sidecars and probes."""
