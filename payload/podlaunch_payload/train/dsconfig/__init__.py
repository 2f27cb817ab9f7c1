"""A user's DeepSpeed configuration, read and checked without importing DeepSpeed, so that the launcher can do it."""
