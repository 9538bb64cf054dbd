"""The tasks that run a user's function or program."""
