"""Patches of transformers, accelerate, DeepSpeed and torch, for any job. `startup/table.py` says when each applies."""
