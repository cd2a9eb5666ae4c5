"""Reading the Python stacks of the job's processes on this host, and telling whether they move."""
