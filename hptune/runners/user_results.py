"""Reads the scores that a user's code returns."""

from collections.abc import Mapping
from typing import Any

from hptune.core.errors import TrialFailed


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
