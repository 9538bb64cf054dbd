"""What calling a user's code takes: its working folder, its arguments, and the scores that it returns."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hptune.core.errors import TrialFailed


def work_in(folder: Path) -> None:
    """The code finds its files in the same place whether it runs here, on a queue's worker or on a cluster."""
    if folder.is_dir():
        os.chdir(folder)


def takes_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def as_metrics(result: Any, main: str, source: str) -> dict[str, float]:
    """A number stands for the main metric. A dict must hold it, and may hold others."""
    named = result if isinstance(result, Mapping) else {main: result}
    if main not in named:
        names = ", ".join(map(str, named)) or "nothing"
        raise TrialFailed(f"{source} gave {names}, but not the study's metric, {main}")
    metrics = {}
    for name, value in named.items():
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            metrics[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise TrialFailed(f"{source} gave {type(value).__name__} for {name}, not a number") from None
    return metrics
