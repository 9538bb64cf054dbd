"""What a training run reports. Plain data: the supervisor reads it without torch."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Step(NamedTuple):
    """One optimizer step."""

    number: int
    epoch: float
    loss: float
    lr: float


@dataclass(frozen=True)
class Evaluation:
    number: int
    """Counted from 1. Optuna calls it the step."""
    epoch: float
    metrics: dict[str, float]
    last: bool = False
    steps: list[Step] = field(default_factory=list)
    """The optimizer steps since the evaluation before."""
    histograms: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)
    """Counts and bin edges of weights and gradients, when they are watched."""


class TrialFailed(Exception):
    """A trial cannot go on, for a reason that needs no traceback."""
