"""A trial's life, from its checkpoint to its next pause or its end. The search, `train` and `confirm` all run this."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial

from hptune.core.errors import HptuneError, TrialCrashed, TrialFailed
from hptune.core.events import Checkpointed, Evaluated, Finished, Pruned, Started, Step, Stopped, TrainingEvent
from hptune.search.decisions import Decision
from hptune.search.records import State, TrialKind
from hptune.storage.trial_writer import TrialWriter
from hptune.tracking.observer import Tracker, TrialEnd, TrialStart

Training = Callable[[TrialWriter], Generator[TrainingEvent, None, None]]
"""Trains a trial from its checkpoint. Closing the generator stops the training."""

_MAX_LOST_WORKERS = 5


def run_trial(trial: TrialWriter, training: Training, tracker: Tracker) -> None:
    is_single_run = trial.stored.kind is TrialKind.SINGLE_RUN
    try:
        if trial.stored.reason:
            # It was paused, and has been claimed only to be pruned.
            trial.finish(State.PRUNED, trial.stored.reason)
        elif trial.stored.lost_workers >= _MAX_LOST_WORKERS:
            trial.finish(State.FAILED, f"{trial.stored.lost_workers} workers in a row died while running it")
        else:
            trial.rewind()
            _train(trial, training, tracker)
    except TrialFailed as failure:
        trial.finish(State.FAILED, str(failure))
    except TrialCrashed as crash:
        if is_single_run:
            trial.finish(State.FAILED, str(crash))
        elif trial.retry_after(crash):
            tracker.notice(f"Trial {trial.stored.number}: {crash}. It is tried again.")
    except (HptuneError, KeyboardInterrupt):
        # The trial is not at fault, so another worker may continue it.
        if not is_single_run:
            with suppress(HptuneError):
                trial.release()
        raise
    finally:
        if trial.stored.state != State.RUNNING:
            tracker.trial_ended(_end(trial))


def _train(trial: TrialWriter, training: Training, tracker: Tracker) -> None:
    with closing(training(trial)) as events:
        for event in events:
            match event:
                case Started():
                    if event.restart_reason:
                        tracker.notice(f"Trial {trial.stored.number} starts over, because {event.restart_reason}.")
                        tracker.trial_dropped()
                        trial.rewind(to_start=True)
                    trial.set_facts(event.facts)
                    tracker.trial_started(_start(trial, event.notices))
                case Step():
                    tracker.step(event)
                case Evaluated():
                    decision = trial.record(event)
                    tracker.evaluation(event.evaluation)
                    if decision is not Decision.CONTINUE:
                        return
                case Checkpointed():
                    trial.keep_checkpoint(event.checkpoint)
                case Finished():
                    trial.set_facts(trial.stored.facts | event.facts)
                    trial.finish(State.COMPLETE, model=event.model)
                case Pruned():
                    trial.finish(State.PRUNED, event.reason)
                case Stopped():
                    trial.release(event.checkpoint)


def _start(trial: TrialWriter, notices: Sequence[str] = ()) -> TrialStart:
    stored, policy = trial.stored, trial.claims.policy
    return TrialStart(
        number=None if stored.kind is TrialKind.SINGLE_RUN else stored.number,
        params=stored.params,
        settings=stored.settings,
        facts=stored.facts,
        epochs_done=stored.epochs,
        resumed=bool(stored.checkpoint),
        notices=notices,
        label=f"trial {stored.retry_of}, seed {stored.seed}" if stored.kind is TrialKind.CONFIRMATION else None,
        has_all_settings=policy.space_is_declared,
        steps_are_epochs=policy.steps_are_epochs,
        folds=trial.claims.study.spec.search.folds,
    )


def _end(trial: TrialWriter) -> TrialEnd:
    stored, start = trial.stored, _start(trial)
    model = partial(trial.artifacts.reading, stored.model) if stored.model and trial.is_best() else None
    outcome = str(stored.state), stored.value, stored.reason, stored.seconds
    return TrialEnd(start, *outcome, trial.evaluations, model, stored.metrics)
