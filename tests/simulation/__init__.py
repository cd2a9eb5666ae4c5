"""A whole cluster in one process: the product's own core and loop, on a simulated clock, network, disk and Ray."""
