"""What an Optuna objective is given in place of Optuna's own trial, study and storage."""
