"""A study's status and trials as the plain data that `--json` prints."""

from typing import Any

from hptune.artifacts.store import ArtifactStore
from hptune.search import queries
from hptune.search.database import Database
from hptune.search.records import State, StudyRecord, TrialRecord, trial_subject, untuned_subject
from hptune.training.events import overall_usage


def status(database: Database, study: StudyRecord, store: ArtifactStore) -> dict[str, Any]:
    standing = database.read(lambda tx: queries.standing(tx, study))
    metric, best = study.metric, standing.best

    def score(subject: str, split: str) -> float | None:
        return standing.scores.get((subject, split), {}).get(metric.name)

    def scores(trial: TrialRecord | None) -> dict[str, float | None] | None:
        if trial is None or trial.state != State.COMPLETE:
            return None
        return {"validation": trial.value, "test": score(trial_subject(trial.number), "test")}

    leader = best or standing.defaults
    subject = untuned_subject(leader.params if leader else {})
    untuned = {split: score(subject, split) for split in ("validation", "test")}
    return {
        "name": study.name,
        **study.goals.written(),
        "constraints": study.goals.bounds,
        "budget": {name: study.budget[name] for name in ("trials", "total_epochs", "timeout")},
        "spent": {"trials": sum(standing.counts.values()), "epochs": standing.epochs, "seconds": study.active_seconds},
        "counts": standing.counts,
        "best": best and _contents(best, study, store),
        **(
            {"pareto": [_contents(each, study, store) for each in standing.pareto]}
            if len(study.goals.metrics) > 1
            else {}
        ),
        "verdict": {
            "untuned": None if untuned["validation"] is None else untuned,
            "defaults": scores(standing.defaults),
            "best": scores(best),
            "against_defaults": None,
        },
        "confirmation": None,
        "queued": study.queued,
        "stopped": study.stopped,
        "workers": [{"host": worker.host, "pid": worker.pid, "trial": trial} for worker, trial in standing.workers],
    }


def trials(database: Database, study: StudyRecord, store: ArtifactStore) -> list[dict[str, Any]]:
    records, curves = database.read(lambda tx: (queries.trials(tx, study), queries.curves(tx, study)))
    return [
        {
            **_contents(trial, study, store),
            "state": str(trial.state),
            "feasible": trial.feasible,
            "origin": trial.origin,
            "defaults": trial.defaults,
            "retry_of": trial.retry_of,
            "epochs": trial.epochs,
            "seconds": trial.seconds,
            "reason": trial.reason,
            "run": trial.facts,
            "usage": overall_usage(each["usage"] for each in curves.get(trial.number, [])),
            "evaluations": [_repeatable(each) for each in curves.get(trial.number, [])],
        }
        for trial in records
    ]


def _repeatable(evaluation: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in evaluation.items() if name != "usage"}


def _contents(trial: TrialRecord, study: StudyRecord, store: ArtifactStore) -> dict[str, Any]:
    return {
        "number": trial.number,
        "value": trial.value,
        "values": [trial.metrics.get(metric.name) for metric in study.goals.metrics],
        "metrics": trial.metrics,
        "params": trial.params,
        "settings": trial.settings,
        "model": trial.model and store.location(trial.model),
    }
