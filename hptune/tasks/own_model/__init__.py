"""The tasks that put a user's own model on the shared loop."""
