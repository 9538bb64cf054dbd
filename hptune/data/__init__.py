"""Readers, column roles and splits."""
