"""What is patched into any Trainer, the bundled payload's or a user's."""
