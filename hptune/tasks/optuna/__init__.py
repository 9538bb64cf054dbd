"""An objective written for Optuna, which suggests its own parameters as it runs."""
