"""`map_gpus`: the notebook starts a worker for each card, which forks a process for each job."""
