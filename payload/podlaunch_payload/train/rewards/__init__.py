"""GRPO's reward functions: how a job names them, how they are loaded, and their trial before any host is made."""
