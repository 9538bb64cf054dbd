"""Studies on a real database, with made-up curves in place of training."""

from benchmarks.simulation import NoFiles, simulate
from hptune.api.trials import list_trials
from hptune.search.decisions import NoTrial
from hptune.storage import catalog, tables
from hptune.study.open import Target

UNIT = {"low": 0.0, "high": 1.0}


def study(params=None, keys=None, **search):
    values = {"task": "function", "objective": "none:none", "direction": "maximize", "search": search}
    return values | {"params": {"epochs": 8, "x": UNIT, **(params or {})}} | (keys or {})


def rising(settings, epoch):
    return {"score": settings["x"] * (1 - 0.5**epoch)}


def stretch(claims, trial, curve=rising, seconds=0, size=0, removed=None):
    """Runs a claimed trial until it pauses or ends."""

    def keep_time():
        epochs = sum(trial.epochs for trial in trial_rows(claims))
        catalog.update(claims.database, claims.record, active_seconds=seconds * epochs)

    def timed_curve(settings, epoch):
        if seconds:
            keep_time()
        return curve(settings, epoch)

    result = simulate(claims, trial, timed_curve, NoFiles(size, [] if removed is None else removed), seconds)
    if seconds:
        keep_time()
    return result


def spend(claims, *arguments, watch=lambda: None, **options):
    """Runs the study to its end, calls `watch` whenever a trial pauses or ends, and returns the trials."""
    while not isinstance(trial := claims.claim(), NoTrial):
        stretch(claims, trial, *arguments, **options)
        watch()
    return stored(claims)


def trial_rows(claims):
    """Much quicker than `stored`, which opens the study anew."""
    query = tables.trials.select().where(tables.trials.c.study == claims.record.id)
    return claims.database.read(lambda tx: tx.execute(query).all())


def stored(claims):
    return list_trials(Target.of(claims.record.name))
