"""The study file: its schema, its search space and what it may say about each task."""
