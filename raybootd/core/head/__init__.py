"""What a node decides only while it is head."""
