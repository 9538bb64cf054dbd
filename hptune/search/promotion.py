"""`pruner: promote`: trials rest at rungs, and the promising ones are continued.

Everything here follows from the study's history, so any worker decides alike and none waits for another.
"""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hptune.config.goals import Point, front
from hptune.config.space import Settings
from hptune.search.history import History
from hptune.search.records import State, TrialRecord

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_RUNGS = (1 / 8, 1 / 4, 1 / 2)
_USUAL_WARM_UP = 0.1
_MOST_RESTING = 32
_ENOUGH_CURVES = 2
_OPTIMISM = 1.25
_TIME_MARGIN = 1.5


@dataclass(frozen=True)
class Rules:
    """The arguments of the pruner."""

    reduction_factor: float = 3
    leaders: int = 2
    disk: str = "10GB"

    def __post_init__(self) -> None:
        if self.reduction_factor <= 1 or self.leaders < 1 or self.leaders % 1:
            raise ValueError("reduction_factor must be above 1, and leaders a whole number from 1.")
        self.disk_bytes  # noqa: B018

    @cached_property
    def disk_bytes(self) -> float:
        if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b", str(self.disk).lower())):
            raise ValueError(f"disk should be a size, such as 500MB or 20GB, not {self.disk}.")
        return float(size[1]) * _UNITS[size[2] or ""]


@dataclass(frozen=True, eq=False)
class Runner:
    """A trial, as the race sees it."""

    trial: TrialRecord
    scores: tuple[Point, ...]
    """Its best evaluation up to each rung that it has reached."""
    best: Point | None
    epochs_left: float
    resting: bool

    @property
    def level(self) -> int:
        return len(self.scores) - 1

    @property
    def seconds_left(self) -> float:
        return self.trial.seconds * self.epochs_left / self.trial.epochs


class Promoter:
    def __init__(self, rules: Rules, declared_steps: int | None, steps_per_epoch: int) -> None:
        self.rules, self._declared, self._per_epoch = rules, declared_steps, steps_per_epoch
        self._known: dict[tuple[int, int | None], Runner] = {}

    def race(self, history: History, judged: tuple[TrialRecord, Mapping[int, Point]] | None = None) -> "Race":
        """`judged` is a trial with evaluations that the history lacks, taken as if it rested after them."""
        length = self._length(history)
        runners = {}
        for number, trial in history.trials.items():
            if (known := self._known.get((number, length))) is None or known.trial is not trial:
                known = self._known[number, length] = self._runner(trial, history.points[number], length, trial.resting)
            runners[number] = known
        if judged:
            runners[judged[0].number] = self._runner(*judged, length, True)
        return Race(self.rules, runners)

    def _length(self, history: History) -> int | None:
        """Own code need not declare its length. Its first trial then runs to the end and shows it."""
        first = history.first_complete
        return self._declared or (len(history.curves[first.number]) if first else None)

    def rungs(self, trial: TrialRecord, history: History) -> tuple[int, ...]:
        """The steps at which a trial is judged."""
        return tuple(map(math.ceil, self._rungs(trial, self._length(history))))

    def first_stretch(self, settings: Settings, history: History) -> float:
        """The most epochs that a new trial runs before it can pause."""
        rungs = self.rungs(TrialRecord("", 0, State.RUNNING, {}, settings), history)
        return rungs[0] / self._per_epoch if rungs and "warmup_steps" not in settings else settings.get("epochs", 1)

    def _rungs(self, trial: TrialRecord, length: int | None) -> tuple[float, ...]:
        """At an eighth, a quarter and half of the trial's own run, and later by what its warm-up costs."""
        if not length:
            return ()
        own = self._steps(trial, length)
        steps = sorted({max(1, int(length * share)) for share in _RUNGS} - {length})
        places = [max(1, round(own * _with_warm_up(step / length, _warm_up(trial)), 6)) for step in steps]
        # In a run of few evaluations, waiting for the next one would cost most of what a pause saves.
        return tuple(int(place) if own < 1 / _RUNGS[0] and place % 1 < 1 / 3 else place for place in places)

    def _steps(self, trial: TrialRecord, length: int) -> int:
        return trial.settings["epochs"] * self._per_epoch if "epochs" in trial.settings else length

    def _runner(self, trial: TrialRecord, points: Mapping[int, Point], length: int | None, resting: bool) -> Runner:
        def best(up_to: float) -> Point:
            return min((point for step, point in points.items() if step <= up_to), key=lambda point: point.losses[0])

        def at(rung: float) -> Point:
            # The evaluation after a rung alone would favour the trials whose rungs fall just past an evaluation.
            before, after, share = best(math.floor(rung)), best(math.ceil(rung)), rung % 1
            losses = (a + share * (b - a) for a, b in zip(before.losses, after.losses, strict=True))
            return Point(after.violation, tuple(losses))

        rungs, steps = self._rungs(trial, length), len(points)
        scores = tuple(at(rung) for rung in rungs if rung <= steps or trial.state == State.COMPLETE)
        left = max(0, self._steps(trial, length) - steps) / self._per_epoch if length else 0
        overall = best(math.inf) if points and trial.state != State.FAILED else None
        if resting and overall and not scores:
            # The rungs have moved since it paused, as they do when the range of `epochs` is edited.
            scores = (overall,)
        return Runner(trial, scores, overall, left, resting)


def _warm_up(trial: TrialRecord) -> float:
    if "warmup_steps" in trial.facts:
        return min(1.0, trial.facts["warmup_steps"] / trial.facts["total_steps"])
    ratio = trial.settings.get("warmup_ratio")
    return ratio if isinstance(ratio, float) and 0 < ratio <= 1 else 0.0


def _with_warm_up(share: float, warm_up: float) -> float:
    """The share of a run by which its learning rates add up to what they would by `share` with the usual warm-up."""
    area = max(share - _USUAL_WARM_UP / 2, share / 2)
    return max(share, math.sqrt(2 * warm_up * area) if area < warm_up / 2 else area + warm_up / 2)


class Race:
    """Where the trials stand at one moment."""

    def __init__(self, rules: Rules, runners: Mapping[int, Runner]) -> None:
        self._rules, self.runners = rules, runners
        self.resting = [runner for runner in runners.values() if runner.resting]
        self._complete = [runner for runner in runners.values() if runner.trial.state == State.COMPLETE and runner.best]
        self._tops: dict[int, list[Runner]] = {}
        self._gains: dict[int, np.ndarray] = {}
        self._usual_gains: dict[int, np.ndarray] = {}

    def _ranked(self, level: int) -> list[Runner]:
        if level not in self._tops:
            reached = [runner for runner in self.runners.values() if runner.level >= level]
            order = _order([runner.scores[level] for runner in reached])
            self._tops[level] = [reached[at] for at in order]
        return self._tops[level]

    def _quota(self, level: int) -> float:
        fell_short = sum(
            runner.trial.state == State.FAILED and runner.level == level - 1 for runner in self.runners.values()
        )
        return (len(self._ranked(level)) + fell_short) / self._rules.reduction_factor

    def _gains_after(self, level: int) -> np.ndarray:
        """How much each complete trial still improved after this rung, in each metric."""
        if level not in self._gains:
            ends = [(each.scores[level], each.best) for each in self._complete if each.best and each.level >= level]
            self._gains[level] = np.array([np.subtract(then.losses, last.losses) for then, last in ends])
        return self._gains[level]

    def _improved(self, runner: Runner, gains: Any) -> Point:
        assert runner.best
        return Point(runner.best.violation, tuple(np.subtract(runner.best.losses, gains).tolist()))

    @cached_property
    def _to_beat(self) -> dict[int, Point]:
        """The best that the trials which may still win have shown."""
        points = {
            number: runner.best
            for number, runner in self.runners.items()
            if runner.best and not runner.best.violation and runner.trial.state != State.PRUNED
        }
        return {number: points[number] for number in front(points)}

    def _has_a_chance(self, runner: Runner) -> bool:
        """Whether it would lead after a somewhat larger gain than any trial has yet made from its rung."""
        if len(gains := self._gains_after(runner.level)) < _ENOUGH_CURVES:
            return True
        hope = Point(0.0, self._improved(runner, _OPTIMISM * gains.max(0).clip(0)).losses)
        return not any(point.covers(hope) for number, point in self._to_beat.items() if number != runner.trial.number)

    def _promoted(self) -> list[Runner]:
        """The resting trials that are in the top share of their rung and could still win, deepest rung first."""
        levels = sorted({runner.level for runner in self.resting}, reverse=True)
        return [
            runner
            for level in levels
            for runner in self._ranked(level)[: int(self._quota(level))]
            if runner.resting and runner.level == level and self._has_a_chance(runner)
        ]

    def spares(self, runner: Runner) -> bool:
        """For a trial that cannot rest: whether it goes on. With no later chance, a doubt counts for it."""
        top = self._ranked(runner.level)[: math.ceil(self._quota(runner.level))]
        return not self._complete or (runner in top and self._has_a_chance(runner))

    def _expected(self, runner: Runner) -> Point:
        if runner.trial.state == State.COMPLETE or not len(self._gains_after(runner.level)):
            return self._improved(runner, 0.0)
        if runner.level not in self._usual_gains:
            self._usual_gains[runner.level] = np.median(self._gains_after(runner.level), 0)
        return self._improved(runner, self._usual_gains[runner.level])

    @cached_property
    def _outlook(self) -> list[Runner]:
        """The trials that can still be winners, by the score that they are expected to end with."""
        going = [each for each in self.runners.values() if not each.trial.finished and each.scores]
        runners = [*self._complete, *going]
        return [runners[at] for at in _order([self._expected(runner) for runner in runners])]

    def _leaders(self, epochs: float) -> tuple[list[Runner], list[Runner]]:
        """The resting trials that are worth finishing and affordable, and the favourites among them.

        The favourites are expected to win. The other leaders are the next best few, and any that is ahead already.
        """
        expected = {runner.trial.number: self._expected(runner) for runner in self._outlook}
        ahead = set(front(expected))
        chosen = {*list(expected)[: int(self._rules.leaders)], *ahead, *self._to_beat}
        leaders: list[Runner] = []
        for runner in self._outlook:
            affordable = sum(each.epochs_left for each in (*leaders, runner)) <= epochs
            if runner.resting and runner.trial.number in chosen and affordable and self._has_a_chance(runner):
                leaders.append(runner)
        return leaders, [runner for runner in leaders if runner.trial.number in ahead]

    def owed(self, epochs: float) -> float:
        """What is kept back to finish the favourites."""
        return sum(runner.epochs_left for runner in self._leaders(epochs)[1])

    def run_seconds(self) -> float:
        """How long a whole run usually takes."""
        timed = [each for each in self.runners.values() if each.trial.epochs and each.best]
        return statistics.median([each.trial.seconds + each.seconds_left for each in timed] or [0])

    def due(self, epochs: float, seconds: float, closing: bool) -> list[Runner]:
        """The resting trials that may go on now, with this much of the budget left. `closing`: no new one can start."""
        leaders, favourites = self._leaders(epochs)
        owed = sum(runner.epochs_left for runner in favourites)
        # A favourite may still fail. Until one has come through, enough is kept back for another to take its place.
        others = [] if any(not each.trial.defaults for each in self._complete) else self.resting
        spare = max(others, key=lambda runner: runner.epochs_left, default=None)
        needed = sum(runner.seconds_left for runner in favourites) + sum(r.trial.seconds for r in favourites[:1])
        short_of_time = seconds < _TIME_MARGIN * needed + (spare.seconds_left if spare else 0)
        if favourites and (short_of_time or epochs < owed + (spare.epochs_left if spare else 0) + 1):
            return favourites
        promoted = [
            runner for runner in self._promoted() if runner in favourites or runner.epochs_left + owed <= epochs
        ]
        return promoted + leaders * closing

    def surplus(self) -> Runner | None:
        """The least promising resting trial, if there are more than the disk should hold."""
        size = sum(runner.trial.size for runner in self.resting)
        if len(self.resting) > _MOST_RESTING or (len(self.resting) > 1 and size > self._rules.disk_bytes):
            return next(runner for runner in reversed(self._outlook) if runner.resting)
        return None


def _order(points: Sequence[Point]) -> list[int]:
    """Best first: by the bounds, then by how many others beat a point in every metric, then by the main metric."""
    beaten_by = np.zeros(len(points))
    if points and len(points[0].losses) > 1:
        losses = np.array([point.losses for point in points])
        beaten_by = ((losses[None] <= losses[:, None]).all(2) & (losses[None] < losses[:, None]).any(2)).sum(1)
    return sorted(range(len(points)), key=lambda at: (points[at].violation, beaten_by[at], points[at].losses))
