"""Being head: Ray's node table, probes of members, and the head store."""
