"""Jobs on a Slurm cluster whose nodes see the project folder."""
