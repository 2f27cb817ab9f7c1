"""Lets a job start from the model of an earlier run, which it names as `run:NAME`."""
