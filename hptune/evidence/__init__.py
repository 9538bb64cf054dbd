"""The statistics behind "better", "tie" and "worse"."""
