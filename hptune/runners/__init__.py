"""Carries out a run in the training child: with hptune's loop, or with the user's own code."""
