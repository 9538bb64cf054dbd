"""The size of a probe's sample. Planning reads it too, and must not import torch."""

PROBE_ROWS = 4096
"""A probe is fitted to at most this many training rows."""
