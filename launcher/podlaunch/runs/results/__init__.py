"""Reads, follows and removes what a run has produced."""
