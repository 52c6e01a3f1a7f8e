"""Independent jobs, one on each card at a time: notebook, a worker for each card, a job's fork."""
