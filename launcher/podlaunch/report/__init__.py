"""A run's curves and step lines, and the HTML report. Nothing here reads a run's record."""
