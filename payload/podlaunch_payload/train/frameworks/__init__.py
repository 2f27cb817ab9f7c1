"""Recognises the checkpoints, metrics and final model of training loops that do not use transformers' Trainer."""
