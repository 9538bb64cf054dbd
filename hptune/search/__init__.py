"""Storage, leases, sampling and pruning. Optuna, no torch."""
