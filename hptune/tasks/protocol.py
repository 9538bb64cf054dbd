"""What the training child asks of a task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hptune.config.space import Settings
from hptune.training.events import Evaluation, Step


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's numbers."""

    settings: Settings
    seed: int
    resolved: Mapping[str, Any] = field(default_factory=dict)
    """What `auto` stood for when this trial or study first ran, so that it stands for the same again."""


class Run(Protocol):
    facts: dict[str, Any]
    """What was decided for this run beyond its settings."""
    abandonable: bool
    """Whether an exception thrown into the run right now would leave it fit to checkpoint."""

    def events(self) -> Iterator[Step | Evaluation]: ...

    def save_model(self, folder: Path) -> None: ...

    def save_checkpoint(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


class Task(Protocol):
    """Built once in each training child, from the study and its data."""

    def problems(self) -> Iterator[tuple[str, str]]:
        """Parameters that the libraries would refuse or ignore, each with the reason."""

    def resolve(self) -> dict[str, Any]:
        """What `auto` stands for on this machine."""

    def start(self, recipe: Recipe) -> Run: ...

    def score(self, recipe: Recipe, weights: Path | None, split: str) -> dict[str, float]:
        """The metrics of saved weights, or with none of the untuned model."""
