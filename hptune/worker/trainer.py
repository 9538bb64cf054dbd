"""Runs a task's training inside the child, and saves its checkpoints and its best model."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

from hptune.core.errors import CannotResume, Damaged, TrialFailed
from hptune.core.events import Checkpointed, Evaluated, Started, Step, Stopped, TrainingEvent
from hptune.core.metrics import Goals
from hptune.core.protocols import Run, Task
from hptune.worker.messages import Train


class _Suspended(BaseException):
    """Interrupts a long evaluation, so that a suspended run is checkpointed within seconds."""


class Trainer:
    def __init__(self, task: Task, goals: Goals, has_folds: bool = False) -> None:
        self._task, self._goals, self._has_folds = task, goals, has_folds
        self._run: Run | None = None
        self._suspending = False

    def suspend(self, *_: object) -> None:
        """A signal handler. The run saves a checkpoint and stops at its next step."""
        self._suspending = True
        if self._run and self._run.abandonable:
            raise _Suspended

    def train(self, request: Train) -> Generator[TrainingEvent, None, None]:
        try:
            try:
                yield from self._events(request, restart_reason=None)
                return
            except CannotResume as error:
                reason = str(error)
            self._run = None
            yield from self._events(replace(request, checkpoint=None, best=None, model=None, best_step=None), reason)
        finally:
            self._run, self._suspending = None, False

    def _events(self, request: Train, restart_reason: str | None) -> Generator[TrainingEvent, None, None]:
        run = self._run = self._task.start(request.config)
        artifacts, metric = request.artifacts, self._goals.metrics[0]
        best, best_model, best_step = request.best, request.model, request.best_step
        with closing(run), closing(run.events()) as events:
            _resume(run, request)
            yield Started(run.facts, restart_reason, run.suspendable, run.notices)
            try:
                for event in events:
                    if isinstance(event, Step):
                        yield event
                        if self._suspending:
                            raise _Suspended
                        continue
                    if isinstance(event, Checkpointed):
                        if request.resumable:
                            yield Checkpointed(run.save(artifacts, model=False, checkpoint=True)[1])
                        continue
                    if request.config.validates:
                        require_finite(event.metrics, self._goals.names)
                    score = event.metrics.get(metric.name) if request.config.validates else None
                    # A run that holds no rows out keeps its last model, and a mean over more folds replaces the last.
                    is_best = event.last
                    if score is not None:
                        is_best = self._has_folds or best is None or metric.better(score, best)
                    keeps_model, resumable = is_best and request.keeps_model, request.resumable and not event.last
                    model, checkpoint = run.save(artifacts, model=keeps_model, checkpoint=resumable)
                    if is_best:
                        best, best_model, best_step = score, model, event.number
                    # Own code that had to start over would do so again after another pause.
                    pausable = run.pausable and (run.suspendable or not restart_reason)
                    yield Evaluated(replace(event, is_best=is_best), checkpoint, model, pausable, artifacts.size)
            except _Suspended:
                yield Stopped(run.save(artifacts, model=False, checkpoint=request.resumable)[1])
            else:
                yield run.finish(artifacts if request.keeps_model else None, best_model, best_step)


def _resume(run: Run, request: Train) -> None:
    if not request.checkpoint:
        return
    try:
        # Without its best weights, a trial could win and have no model to export.
        if request.model and request.model != request.checkpoint:
            with request.artifacts.reading(request.model):
                pass
        run.resume(request.artifacts, request.checkpoint)
    except Damaged as error:
        raise CannotResume(error) from None


def require_finite(metrics: dict[str, float], names: Iterable[str]) -> None:
    for name in names:
        if name not in metrics:
            raise TrialFailed(f"the study goes by {name}, but the evaluation gave only {', '.join(metrics)}")
        if not math.isfinite(metrics[name]):
            raise TrialFailed(f"{name} came out as {'NaN' if math.isnan(metrics[name]) else 'infinite'}")
