"""Checks of this machine and of a stack's hosts, with a remedy for each failure."""
