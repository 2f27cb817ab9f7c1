"""Rehearses a job with a miniature of its model: trains, saves, kills, resumes, compares, exports and reloads it."""
