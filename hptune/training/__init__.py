"""The one training loop and its parts. torch, no Optuna."""
