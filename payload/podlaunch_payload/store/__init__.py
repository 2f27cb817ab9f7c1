"""A run's store, in a folder or a bucket, and the rules for the checkpoints in it."""
