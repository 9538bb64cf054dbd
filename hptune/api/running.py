"""Runs a study."""

import os

from hptune.api.result import Result
from hptune.api.target import Overrides, Source, Target
from hptune.config.errors import HptuneError


def run(
    study: Source,
    *,
    storage: str | os.PathLike[str] | None = None,
    set: Overrides = None,
    fresh: bool = False,
    progress: bool = True,
) -> Result:
    """Creates, joins or resumes a study, until its budget is spent.

    Args:
        study: A study file, a dict with the same keys, or the name of a stored study.
        storage: A database URL, which takes precedence over the study's own.
        set: Values to change by dotted key, as `--set` does.
        fresh: Set a stored study of this name aside first.
        progress: Report progress on standard error.

    Raises:
        InputError: The study or its data is wrong. Nothing was stored.
        HptuneError: The work failed, or no trial completed. Running again continues it.

    Example:
        result = hptune.run({"task": "embedding", "data": {"train": "pairs.csv"}}, set={"search.trials": 10})
        print(result.best.value, result.best.params, result.best.model)
    """
    return run_target(Target.of(study, storage, set), fresh=fresh, progress=progress)


def run_target(target: Target, *, fresh: bool = False, progress: bool = True) -> Result:
    from hptune.api.entering import enter
    from hptune.reporting.progress import Progress
    from hptune.runner.messages import Open
    from hptune.runner.process import Child
    from hptune.workers.session import Session
    from hptune.workers.signals import Shutdown

    study, data = target.prepare()
    with (
        target.database() as database,
        Progress(quiet=not progress) as display,
        Shutdown() as shutdown,
        Child(Open(study, data), shutdown.check) as child,
    ):
        display.metric = study.metric.name
        for notice in data.notices:
            display.notice(notice)
        try:
            record = enter(database, study, data, child, target.output, fresh, display)
            ending = Session(database, record, study, target.store(record), child, display, shutdown).run()
        finally:
            shutdown.check()
        display.activity(f"The study has ended: {ending.value}.")
    result = Result(target)
    if result.best is None:
        raise HptuneError(
            f"No trial of {target.name} has completed, and {ending.value}. `hptune trials` gives the reasons."
        )
    return result
