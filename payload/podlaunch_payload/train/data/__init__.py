"""Turns a user's files into tokenized rows. The launcher uses this package too, so it must not import torch.

A row passes through these modules in order. `formats` reads a record from a file. `rows` has the objective parse it,
with the help of `columns` (which field is which) and `turns` (their values). `examples` has the objective tokenize it,
with the help of `tokens`, `transcript` and `templates`. `dataset` writes the result for the trainer.

Values that parsing does not read are never dropped silently. `unread_values` and `relevance` decide whether each is an
error, `advice` finds a fix, and `unused` collects the warnings.
"""
