"""What the launcher and the stacks ask the clouds themselves. An SDK is imported only when it is used."""
