"""The built-in trainer, and the patches that any transformers Trainer gets under podlaunch."""
