"""hptune's trial loop on a real database, with a function of the epoch in place of training."""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from hptune.core.errors import TrialFailed
from hptune.core.events import Evaluated, Evaluation, Finished
from hptune.search.decisions import NoTrial
from hptune.storage import catalog, presence
from hptune.storage.claims import Claims
from hptune.storage.trial_writer import TrialWriter
from hptune.study.open import Target
from hptune.study.register import register
from hptune.tracking.observer import Tracker
from hptune.worker.messages import Train
from hptune.worker.policies import policy_for
from hptune.worker.trainer import Trainer
from hptune.worker.trial import run_trial


@dataclass
class NoFiles:
    """Artifacts that are only names."""

    size: int = 0
    removed: list = field(default_factory=list)

    def reading(self, key):
        return nullcontext()

    def remove(self, key):
        self.removed.append(key)


class CurveRun:
    """`curve(settings, epoch)` gives an evaluation's metrics, or None where the training diverges."""

    suspendable, pausable, abandonable, notices = True, True, False, ()

    def __init__(self, config, curve):
        self._config, self._curve, self._epoch, self.facts = config, curve, 0, {}

    def events(self):
        settings = self._config.settings
        while self._epoch < settings["epochs"]:
            self._epoch += 1
            if (metrics := self._curve(settings, self._epoch)) is None:
                raise TrialFailed("<b>it diverged</b>")
            yield Evaluation(self._epoch, self._epoch, metrics, last=self._epoch == settings["epochs"])

    def save(self, artifacts, model, checkpoint):
        name = f"{self._config.number}-{self._epoch}"
        return f"model-{name}" if model else None, f"checkpoint-{name}" if checkpoint else None

    def resume(self, artifacts, checkpoint):
        self._epoch = int(checkpoint.rpartition("-")[2])

    def finish(self, artifacts, best_model, best_step):
        return Finished()

    def close(self):
        pass


def run_in_process(claims, claimed, task, artifacts, epoch_seconds=0):
    """Runs a claimed trial of this task until it pauses or ends."""

    def training(trial):
        for event in Trainer(task, claims.study.goals).train(Train.resuming(trial.stored, claims.study, artifacts)):
            if isinstance(event, Evaluated):
                trial.seconds += epoch_seconds
            yield event

    trial = TrialWriter(claims, claimed, artifacts)
    run_trial(trial, training, Tracker())
    return trial.stored


def simulate(claims, claimed, curve, artifacts=None, epoch_seconds=0):
    task = SimpleNamespace(start=lambda config: CurveRun(config, curve))
    return run_in_process(claims, claimed, task, artifacts or NoFiles(), epoch_seconds)


@contextmanager
def joined(values, storage, fresh=False):
    """A worker's claims on a study whose code is never run."""
    target = Target.of({"task": "function", "objective": "none:none", **values}, storage)
    study, _ = target.open()
    with target.database() as database:
        record = register(database, target, study, None, lambda: None, fresh, Tracker())
        yield Claims(database, record, study, policy_for(study))


def _as_metrics(score):
    return None if math.isnan(score) else {"score": score}


def scores(claims, score):
    """Runs the study on one worker, and yields each epoch's `score(settings, epoch)`. NaN fails a trial."""
    seen = []

    def curve(settings, epoch):
        seen.append(score(settings, epoch))
        return _as_metrics(seen[-1])

    while not isinstance(claimed := claims.claim(), NoTrial):
        simulate(claims, claimed, curve)
        yield from seen
        seen.clear()


def times_left(claims, score, epoch_seconds, workers=1, overhead=0.0):
    """Runs the study to its end, and returns (estimated, true) seconds left at each of the first worker's epochs.

    `epoch_seconds(settings)` is the training time of an epoch, and `overhead` passes beside it. Each worker is a
    greenlet, which hands control to the simulated clock for the length of an epoch.
    """
    database, record, clock = claims.database, claims.record, getcurrent()
    others = [Claims(database, record, claims.study, type(claims.policy)) for _ in range(workers - 1)]
    everyone = [claims, *others]
    for joining in everyone:
        database.write(partial(presence.renew, worker=joining.worker, study=record.id, lease=3600, since=None))

    def curve(settings, epoch):
        clock.switch(epoch_seconds(settings) + overhead)
        return _as_metrics(score(settings, epoch))

    def work(index):
        while not isinstance(claimed := everyone[index].claim(), NoTrial):
            simulate(everyone[index], claimed, curve, epoch_seconds=epoch_seconds(claimed.settings))

    now, timeout = record.active_seconds, record.budget["timeout"] or math.inf
    running, epoch_ends, estimates = {}, {}, []
    while now < timeout:
        # The worker whose epoch has just ended records it, before the idle ones look for work.
        for index in sorted(set(range(workers)) - set(epoch_ends), key=lambda index: (not running.get(index), index)):
            running[index] = running.get(index) or greenlet(partial(work, index))
            if (seconds := running[index].switch()) is not None:
                epoch_ends[index] = now + seconds
                if index == 0:
                    estimates.append((claims.estimate_seconds_left(now), now))
        if not epoch_ends:
            break
        now = min(epoch_ends.pop(min(epoch_ends, key=epoch_ends.get)), timeout)
        catalog.update(database, record, active_seconds=now)
    for leaving in everyone:
        database.write(partial(presence.leave, worker=leaving.worker))
    return [(seconds, now - then) for seconds, then in estimates if seconds is not None]


def relative_error(pairs):
    """The mean error of the estimates, as a share of the mean true time left."""
    return sum(abs(estimated - true) for estimated, true in pairs) / sum(true for _, true in pairs)
