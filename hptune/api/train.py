"""Trains once, outside the search."""

import functools
import time
import uuid
from contextlib import closing
from dataclasses import replace
from typing import Any

import optuna

from hptune.api.trials import stored_trial
from hptune.config.study import Study
from hptune.core.errors import HptuneError
from hptune.core.events import overall_usage
from hptune.core.protocols import RunConfig
from hptune.search.records import State, TrialRecord
from hptune.search.scheduler import train_to_the_end
from hptune.storage import catalog
from hptune.storage.artifacts import ArtifactStore, TrialArtifacts
from hptune.storage.earlier_study import study_before
from hptune.storage.unstored_trial import UnstoredObjective, UnstoredTrial
from hptune.study.identity import refuse_changes
from hptune.study.open import Target, as_stored
from hptune.study.stored_data import stored_summary
from hptune.tracking.observer import Trackers
from hptune.tracking.progress import Progress
from hptune.tracking.throttling import throttled
from hptune.tracking.trackers import trackers
from hptune.worker.child_process import Child
from hptune.worker.child_training import ChildTraining
from hptune.worker.messages import Inspect, Train, run_config
from hptune.worker.objective_calls import ObjectiveCalls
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
        if record and data and data.summary != stored_summary(record):
            progress.notice("The data has changed since the study ran, so this score is not comparable with its own.")
        study = screened(study, data, child, progress)
        config = run_config(original, study) if original else RunConfig(study.space.defaults(), study.spec.search.seed)
        config = replace(config, saves_merged=True)
        artifacts = TrialArtifacts(store, folder)
        progress.activity("Checking the study")
        child.ask(Inspect())
        display = throttled(progress) if study.task.suggests_params else progress
        with closing(Trackers([display, *trackers(study, uuid.uuid4().hex[:12], store, progress, folder)])) as tracker:
            trial, calls = UnstoredTrial(study, config, artifacts), None
            if study.task.suggests_params:
                open_study = functools.partial(_study_before, target, study, original)
                trial = UnstoredObjective(study, config, artifacts, original.params if original else {}, open_study)
                calls = ObjectiveCalls(trial, study, tracker, functools.cache(progress.notice), repeats=number)
            training = ChildTraining(child, lambda _: Train(config, artifacts, resumable=False), calls=calls)
            run_trial(trial, training, train_to_the_end, tracker)
        if trial.stored.state == State.FAILED:
            raise HptuneError(f"{child.take_output()}The training failed: {trial.failure}")
        if trial.stored.state == State.PRUNED:
            cause = f"The objective pruned itself ({trial.failure or 'it raised TrialPruned'}), so there is no score."
            raise HptuneError(cause, "Train other settings, with --trial N or under `params`.")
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


def _study_before(target: Target, study: Study, original: TrialRecord | None) -> optuna.Study:
    with target.database() as database:
        return study_before(database, study, (original.study, original.number) if original else None)
