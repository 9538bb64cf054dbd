"""The training child and its messages."""
