"""Packages that cannot be built in isolation, because their build imports torch or another package of the lock."""
