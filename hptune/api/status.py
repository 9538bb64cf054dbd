"""Reads a stored study's results."""

import os

from hptune.api.result import Result
from hptune.core.caller import called_from
from hptune.study.open import Overrides, Source, Target


@called_from("python")
def load(study: Source, storage: str | os.PathLike[str] | None = None, *, set: Overrides = None) -> Result:
    """Reads a stored study, given by its file or dict, or by its name and storage.

    Example:
        result = hptune.load("stsb", storage="sqlite:///runs/studies.db")
        print(result.best.value, len(result.study.trials))
    """
    target = Target.of(study, storage, set)
    with target.database() as database:
        return Result(target, database)
