"""The interface through which a worker reports a study's progress."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hptune.core.events import Evaluation, Step
from hptune.core.facts import RunFacts


@dataclass(frozen=True)
class TrialStart:
    number: int | None
    """None for a training outside the search."""
    params: Mapping[str, Any]
    settings: Mapping[str, Any]
    facts: RunFacts
    epochs_done: float = 0.0
    resumed: bool = False
    notices: Sequence[str] = ()
    label: str | None = None
    has_all_settings: bool = True
    """False if the run suggests its parameters as it goes, and returns a result apart from its evaluations."""
    steps_are_epochs: bool = True
    folds: int | None = None

    @property
    def name(self) -> str:
        return self.label or ("training" if self.number is None else f"trial {self.number}")


@dataclass(frozen=True)
class TrialEnd:
    start: TrialStart
    state: str
    """complete, pruned, failed or paused."""
    value: float | None
    reason: str | None
    seconds: float
    history: Callable[[], Sequence[Evaluation]]
    """Reads all the trial's evaluations, whichever worker made them."""
    winning_model: Callable[[], AbstractContextManager[Path]] | None = None
    """Opens the trial's model, if it is the best so far."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The value of each metric that the study goes by."""


@dataclass(frozen=True)
class Outlook:
    """The progress of the whole study."""

    best: tuple[int, float] | None
    """The best trial's number and value."""
    seconds_left: Callable[[], float | None]
    """Estimates the time left from the study's current state, or returns None if it is too early to tell."""


class Tracker:
    """Does nothing. A subclass overrides the methods that it needs."""

    def activity(self, text: str) -> None:
        """What the worker is doing while it runs no trial."""

    def notice(self, text: str) -> None: ...

    def report(self, text: str) -> None:
        """A result to show that is no warning."""

    def outlook(self, outlook: Outlook) -> None: ...

    def trial_started(self, start: TrialStart) -> None: ...

    def step(self, step: Step) -> None: ...

    def evaluation(self, evaluation: Evaluation) -> None: ...

    def trial_ended(self, end: TrialEnd) -> None: ...

    def trial_dropped(self) -> None:
        """The trial starts over or moves to another worker, so this run of it has no end to report."""

    def close(self) -> None: ...
