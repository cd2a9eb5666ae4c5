"""A classifier on Lightning."""
