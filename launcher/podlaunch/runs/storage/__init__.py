"""Where a run's inputs, checkpoints, logs and results are kept: a folder on this machine, or a bucket."""
