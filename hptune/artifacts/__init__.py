"""Atomic storage of checkpoints and models."""
