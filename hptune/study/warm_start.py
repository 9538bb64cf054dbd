"""The best settings of earlier studies, for a new one to try first."""

import math

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.errors import InputError
from hptune.search.records import State
from hptune.storage import catalog, queries
from hptune.storage.database import Database

_TOTAL_SETTINGS = 5


def borrowed(database: Database, study: Study, stored: dict[str, list[Settings]]) -> dict[str, list[Settings]]:
    """The settings by study, best first. A study in `stored` has been read before, and need not exist any more."""
    names = study.spec.search.warm_start
    count = math.ceil(_TOTAL_SETTINGS / max(1, len(names)))
    return {name: stored[name] if name in stored else _best_settings(database, study, name)[:count] for name in names}


def _best_settings(database: Database, study: Study, name: str) -> list[Settings]:
    place = study.document.place("search", "warm_start")
    try:
        record = catalog.get(database, name)
    except InputError as error:
        raise InputError(f"search.warm_start: {error.cause}", error.fix, place=place) from None
    trials = database.read(lambda tx: queries.trials(tx, record))
    complete = [trial for trial in trials if trial.state == State.COMPLETE and trial.feasible]
    if not complete:
        cause = f"search.warm_start names {name}, which has no complete trial."
        raise InputError(cause, "Run that first, or remove it.", place=place)
    best: list[Settings] = []
    for trial in sorted(complete, key=lambda trial: record.metric.rank(trial.value or 0.0)):
        shared = trial.params if study.task.suggests_params else study.space.overlap(trial.settings)
        if shared and shared not in best:
            best.append(shared)
    if not best:
        cause = f"search.warm_start names {name}, none of whose settings are in this study's space."
        raise InputError(cause, "Remove it.", place=place)
    return best
