"""Trains a cross-validated trial on all rows, which gives it its model. Any worker continues from its checkpoint."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from hptune.core.errors import HptuneError, TrialCrashed, TrialFailed
from hptune.core.events import Evaluated, Started, Stopped
from hptune.storage.refit_writer import RefitWriter
from hptune.storage.trial_writer import MAX_CRASHES, LeaseLost
from hptune.tracking.observer import Tracker
from hptune.worker.child_process import Child
from hptune.worker.child_training import ChildTraining
from hptune.worker.messages import Train


class RefitFailed(HptuneError):
    pass


def refit(trial: RefitWriter, child: Child, tracker: Tracker, should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Returns whether the trial has its model now. It has not if the run was stopped, or is another worker's."""
    if not trial.claim():
        return False
    name = f"trial {trial.stored.number}" if trial.stored.in_search else "the model"
    tracker.activity(f"{'Continuing to train' if trial.stored.checkpoint else 'Training'} {name} on all rows")
    try:
        for attempt in range(1, MAX_CRASHES + 1):
            with suppress(*([TrialCrashed] if attempt < MAX_CRASHES else [])):
                _train(trial, child, tracker, should_stop)
                break
    except LeaseLost:
        return False
    except (TrialFailed, TrialCrashed) as failure:
        cause = f"Training {name} on all rows failed, so it has no model: {failure}."
        raise RefitFailed(cause, "The scores are kept. Fix the cause, and run again.") from None
    finally:
        with suppress(HptuneError, LeaseLost):
            trial.store(owner=None)
    return trial.stored.model is not None


def _train(trial: RefitWriter, child: Child, tracker: Tracker, should_stop: Callable[[], bool]) -> None:
    request = Train.resuming(trial.stored, trial.claims.study, trial.artifacts)
    request = replace(request, config=replace(request.config, on_all_rows=True))
    trial.seconds, time_limit = 0.0, trial.claims.study.spec.search.trial_timeout
    with closing(ChildTraining(child, time_limit, should_stop).events(request, trial)) as events:
        for event in events:
            match event:
                case Started() if event.restart_reason:
                    tracker.notice(f"The training on all rows starts over, because {event.restart_reason}.")
                case Evaluated():
                    trial.store(checkpoint=event.checkpoint, model=event.model)
                case Stopped() if event.checkpoint:
                    trial.store(checkpoint=event.checkpoint)
