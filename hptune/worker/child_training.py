"""Follows a training in the child from the supervisor, which enforces the time limit and passes on a stop."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass

from hptune.core.errors import TrialCrashed, TrialFailed
from hptune.core.events import Call, Evaluated, Started, Stopped, TrainingEvent
from hptune.storage.trial_writer import TrialWriter
from hptune.worker.child_process import Child, ChildDied
from hptune.worker.messages import CallObjective, Failed, Train
from hptune.worker.objective_calls import ObjectiveCalls

_GRACE_SECONDS = 8.0
"""How long a run may take to stop, before it is killed."""


@dataclass
class ChildTraining:
    child: Child
    time_limit: float | None = None
    should_stop: Callable[[], bool] = lambda: False
    calls: ObjectiveCalls | None = None
    """Set for an Optuna objective."""
    clock: Callable[[], float] = time.monotonic
    _deadline: float = math.inf
    _suspendable: bool = False

    def __call__(self, trial: TrialWriter) -> Generator[TrainingEvent, None, None]:
        request = CallObjective if self.calls else Train
        return self.events(request.resuming(trial.stored, trial.claims.study, trial.artifacts), trial)

    def events(self, request: Train, trial: TrialWriter) -> Generator[TrainingEvent, None, None]:
        if self.should_stop():
            yield Stopped()
            return
        self.child.start()
        self.child.send(request)
        try:
            while self.child.busy:
                event = self._receive(trial)
                try:
                    yield event
                except GeneratorExit:
                    if isinstance(event, Evaluated):
                        self._stop_after_evaluation()
                    raise
                if isinstance(event, Evaluated):
                    if self.should_stop():
                        self._stop_after_evaluation()
                        yield Stopped()
                        return
                    self.child.send(True)
        finally:
            if self.child.busy:
                self.child.kill()

    def _receive(self, trial: TrialWriter) -> TrainingEvent:
        while True:
            # Only time spent waiting for the run counts: an outage or a frozen worker is not the trial's doing.
            before = self.clock()
            try:
                message = self.child.receive()
            except ChildDied as death:
                if self.should_stop():
                    return Stopped()
                raise TrialCrashed(death) from None
            trial.seconds += min(self.clock() - before, 1.0)
            if self.time_limit and trial.seconds > self.time_limit:
                raise TrialFailed(f"it timed out: still running after {self.time_limit:g} s (search.trial_timeout)")
            if isinstance(message, Failed):
                # A signal sent to a whole job can break the run before it reaches the supervisor.
                if isinstance(message.error, TrialCrashed | None) and self.should_stop():
                    return Stopped()
                raise message.error or TrialFailed(message.reason)
            if isinstance(message, Started):
                self._suspendable = message.suspendable
            if self._deadline == math.inf and self.should_stop() and self.child.busy:
                self._deadline = self.clock() + (_GRACE_SECONDS if self._suspendable else 0)
                self.child.suspend()
            if self.calls and isinstance(message, Call):
                self.child.send(self.calls.answer(message))
            elif message is not None:
                return message
            elif self.calls:
                self.calls.while_waiting()
            if self.clock() >= self._deadline:
                self.child.kill()
                return Stopped()

    def _stop_after_evaluation(self) -> None:
        """The user's code gets to clean up, but may hang as it does."""
        self.child.send(False)
        deadline = min(self._deadline, self.clock() + _GRACE_SECONDS)
        with suppress(ChildDied):
            while self.child.receive() is None and self.clock() < deadline:
                pass
