"""The learning rate at each optimizer step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from hptune.config.parameters import SCHEDULERS
from hptune.config.space import arguments
from hptune.config.task import Metric


@dataclass
class Plateau:
    """What the plateau scheduler remembers. The others are functions of the step alone."""

    scale: float = 1.0
    best: float | None = None
    stale: int = 0


class Schedule:
    def __init__(self, settings: Mapping[str, Any], total_steps: int) -> None:
        self.name: str = settings["scheduler"]
        self.arguments = {**SCHEDULERS[self.name], **arguments(settings, "scheduler")}
        self.total_steps = total_steps
        by_ratio = math.ceil(Decimal(str(settings.get("warmup_ratio", 0))) * total_steps)
        self.warmup_steps: int = settings.get("warmup_steps", by_ratio)
        self.plateau = Plateau()

    def factor(self, steps_done: int) -> float:
        """The share of the peak rate for the next step. It is never 0, so a run of one step still trains."""
        if steps_done < self.warmup_steps:
            return (steps_done + 1) / self.warmup_steps
        progress = (steps_done - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        if self.name == "linear":
            return 1 - progress
        if self.name in ("cosine", "cosine_with_restarts"):
            return (1 + math.cos(math.pi * (self.arguments.get("cycles", 1) * progress % 1))) / 2
        return self.plateau.scale

    def observe(self, value: float, metric: Metric, steps_done: int) -> None:
        if self.name != "plateau":
            return
        state = self.plateau
        if state.best is None or metric.better(value, state.best, self.arguments["threshold"]):
            state.best, state.stale = value, 0
        elif steps_done > self.warmup_steps:
            state.stale += 1
        if state.stale > self.arguments["patience"]:
            state.scale, state.stale = state.scale * self.arguments["factor"], 0
