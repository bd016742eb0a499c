"""Running a study's trials, in worker processes on this machine or as jobs on a Slurm cluster."""
