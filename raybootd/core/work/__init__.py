"""The work on the cluster: jobs, attempts, progress, stalls and demand."""
