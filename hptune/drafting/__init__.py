"""Drafts a study file from a user's data, or from another tool's search."""
