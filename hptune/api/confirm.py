"""Reruns a study's finalists and its defaults on fresh seeds."""

from dataclasses import replace

from hptune.api.result import Result
from hptune.config.schema import Method, TrackingSpec
from hptune.core.errors import InputError
from hptune.reporting.dashboard import publish_verdict
from hptune.search.code_versions import edited
from hptune.storage import confirmations
from hptune.study.code import scored_code
from hptune.study.identity import refuse_changes
from hptune.study.open import Target
from hptune.worker.supervisor import supervise


def confirm(target: Target, finalists: int, seeds: int, workers: int) -> Result:
    with target.database() as database:
        study, data = target.open(target.record(database))
    search = study.spec.search
    fresh_seeds = [(search.seed + offset) % 2**32 for offset in range(1, seeds + 1)]
    unpruned = search.model_copy(update={"pruner": Method(name="none")})
    rerun = replace(study, spec=study.spec.model_copy(update={"search": unpruned, "tracking": TrackingSpec()}))
    with supervise(target, rerun, data) as supervisor:
        database = supervisor.database
        record = target.record(database)
        refuse_changes(record, study, data)
        if names := ", ".join(edited(record.code[-1], scored_code(study))):
            cause = f"{names} changed since the study last ran, so its finalists are from other code."
            raise InputError(cause, "Run the study first, with --keep-scores if the edit changes no score.")
        reruns = confirmations.request(database, record, finalists, fresh_seeds, [target.output()])
        supervisor.work(reruns, workers, show_progress=True)
        publish_verdict(database, record, result := Result(target, database))
        return result
