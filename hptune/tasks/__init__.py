"""One module or package per task. torch, no Optuna."""
