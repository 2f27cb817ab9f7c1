"""Reads and checks a user's DeepSpeed configuration without importing DeepSpeed, so that the launcher can do it."""
