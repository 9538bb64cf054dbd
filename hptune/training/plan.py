"""Which rows each optimizer step of a run trains on, and after which steps it is evaluated."""

import bisect
import math
from collections.abc import Iterable, Sequence

import numpy as np


class Plan:
    """Kept as two arrays for each epoch, however many batches there are."""

    def __init__(self, epochs: Iterable[Sequence[np.ndarray]], batches_per_step: int, evals_per_epoch: int) -> None:
        self._size = batches_per_step
        self._epochs: list[tuple[np.ndarray, np.ndarray]] = []
        self._first_steps = [0]
        self.evaluate_after: list[int] = []
        for batches in epochs:
            self._epochs.append((np.concatenate(batches), np.cumsum([0, *map(len, batches)])))
            first, steps = self._first_steps[-1], math.ceil(len(batches) / batches_per_step)
            self.evaluate_after += [
                first + math.ceil(steps * (k + 1) / evals_per_epoch) for k in range(evals_per_epoch)
            ]
            self._first_steps.append(first + steps)

    def __len__(self) -> int:
        return self._first_steps[-1]

    def _locate(self, step: int) -> tuple[int, int]:
        epoch = bisect.bisect_right(self._first_steps, step) - 1
        return epoch, step - self._first_steps[epoch]

    def batches(self, step: int) -> list[np.ndarray]:
        """Steps are counted from 0."""
        epoch, within = self._locate(step)
        rows, bounds = self._epochs[epoch]
        return np.split(rows, bounds[within * self._size : (within + 1) * self._size + 1])[1:-1]

    def epochs_after(self, step: int) -> float:
        epoch, within = self._locate(step)
        return epoch + (within + 1) / (self._first_steps[epoch + 1] - self._first_steps[epoch])
