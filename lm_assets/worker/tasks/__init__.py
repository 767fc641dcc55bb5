"""What a worker can be asked to do. Each task writes into the job's output folder and returns metrics."""
