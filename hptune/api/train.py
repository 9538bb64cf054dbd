"""Trains once, outside the search."""

import time
import uuid
from contextlib import closing
from dataclasses import replace
from typing import Any

from hptune.api.trials import stored_trial
from hptune.core.errors import HptuneError, TrialCrashed
from hptune.core.events import Checkpoint, Evaluated, Evaluation, overall_usage
from hptune.core.protocols import Artifacts, RunConfig
from hptune.search.records import State, TrialRecord
from hptune.search.scheduler import BudgetLeft, Decide, Decision, train_to_the_end
from hptune.storage import catalog
from hptune.storage.artifacts import ArtifactStore, TrialArtifacts
from hptune.storage.trial_writer import Trial
from hptune.study.identity import refuse_changes
from hptune.study.open import Target, as_stored
from hptune.tasks.base import Study
from hptune.tracking.observer import Trackers
from hptune.tracking.progress import Progress
from hptune.tracking.trackers import trackers
from hptune.worker.child_process import Child
from hptune.worker.child_training import ChildTraining
from hptune.worker.messages import Inspect, Train, run_config
from hptune.worker.screening import screened
from hptune.worker.trial import run_trial


def train(target: Target, number: int | None = None) -> dict[str, Any]:
    """Trains the defaults, or the trial with this number again."""
    study, data = target.open()
    original, recorded = None, None
    with target.database() as database:
        record = catalog.find(database, target.name) if number is None else target.record(database)
        if record and record.identity.get("search.models", []) == study.spec.search.models:
            study = as_stored(study, record)
        if record and number is not None:
            refuse_changes(record, study, data)
            original = stored_trial(database, record, number)
            recorded = {"state": original.state, "value": original.value, "epochs": original.epochs}
            recorded["reason"] = original.reason
    store = target.store(record) if record else ArtifactStore((target.output(),))
    folder = time.strftime("train-%Y%m%d-%H%M%S")
    with Progress() as progress, Child(study, data) as child:
        progress.metric = study.metric.name
        for notice in target.notices(data):
            progress.notice(notice)
        study = screened(study, data, child, progress)
        config = run_config(original, study) if original else RunConfig(study.space.defaults(), study.spec.search.seed)
        config = replace(config, saves_merged=True)
        trial = _UnstoredTrial(study, config, TrialArtifacts(store, folder))
        progress.activity("Checking the study")
        child.ask(Inspect())
        training = ChildTraining(child, lambda _: Train(config, trial.artifacts, resumable=False))
        with closing(Trackers([progress, *trackers(study, uuid.uuid4().hex[:12], store, progress, folder)])) as tracker:
            run_trial(trial, training, train_to_the_end, tracker)
        if trial.stored.state == State.FAILED:
            raise HptuneError(f"{child.take_output()}The training failed: {trial.failure}")
    evaluations = trial.evaluations()
    return {
        "name": target.name,
        "trial": number,
        "recorded": recorded,
        "metric": study.metric.name,
        "value": trial.stored.value,
        "settings": trial.stored.settings,
        "run": trial.stored.facts,
        "model": trial.stored.model and store.location(trial.stored.model),
        "usage": overall_usage(evaluation.usage for evaluation in evaluations),
        "evaluations": [{"step": e.number, "epoch": e.epoch, "metrics": e.metrics} for e in evaluations],
    }


class _UnstoredTrial(Trial):
    """A trial that belongs to no study, and is never paused or pruned."""

    def __init__(self, study: Study, config: RunConfig, artifacts: Artifacts) -> None:
        settings = study.space.used(config.settings)
        self.stored = TrialRecord("", 0, State.RUNNING, study.space.params(settings), study.secrets.hide(settings))
        self.artifacts, self.seconds = artifacts, 0.0
        self.failure: str | None = None
        self._goals = study.goals
        self._evaluations: list[Evaluation] = []

    def set_facts(self, facts: dict[str, Any]) -> None:
        self.stored.facts = facts

    def record(self, evaluated: Evaluated, decide: Decide) -> Decision:
        if evaluated.evaluation.is_best and self.stored.model:
            self.artifacts.remove(self.stored.model)
        self.stored.add(evaluated, self._goals)
        self._evaluations.append(evaluated.evaluation)
        decision, _ = decide(self.stored, evaluated, BudgetLeft())
        self.stored.state, self.stored.seconds = decision.value, self.seconds
        return decision

    def finish(self, state: State, reason: str | None = None, model: str | None = None) -> None:
        if model and self.stored.model:
            self.artifacts.remove(self.stored.model)
        self.stored.state, self.stored.seconds, self.failure = state, self.seconds, reason
        self.stored.model = model or self.stored.model
        if state is State.FAILED:
            self.stored.set_best(self._goals, None, None, None)

    def rewind(self, to_start: bool = False) -> None:
        """It has no checkpoint to go back to."""

    def release(self, checkpoint: Checkpoint | None = None) -> None:
        """No other worker can continue it."""

    def retry_after(self, crash: TrialCrashed) -> bool:
        raise HptuneError(str(crash))

    def evaluations(self) -> list[Evaluation]:
        return self._evaluations

    def is_best(self) -> bool:
        return self.stored.state == State.COMPLETE
