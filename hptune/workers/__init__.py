"""The supervisor's side of a worker: the loop, its lease and its signals."""
