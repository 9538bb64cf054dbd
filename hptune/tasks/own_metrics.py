"""Calls a user's metrics: functions, whose arguments go by name, or objects in the style of torchmetrics."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hptune.config.code import load_object
from hptune.config.errors import InputError
from hptune.config.study import Study
from hptune.tasks.own_results import as_metrics

_MEANINGS = {
    "probabilities": r"prob|score",
    "predictions": r"pred|hyp|out|hat|guess|generated",
    "targets": r"tru|actual|expect|gold|ref|target|label|^y$",
}
"""What an argument's name stands for. The first match counts, so `predicted_labels` are predictions."""

Updates = Callable[[Any], Iterable[Sequence[Any]]]
"""The tensors to feed this metric object, batch by batch."""


def with_own_metrics(
    study: Study, result: Mapping[str, float], offered: Mapping[str, Any], updates: Updates | None = None
) -> dict[str, float]:
    """An argument whose name says nothing takes the first of `offered` that is left."""

    def compute(reference: str) -> Any:
        own = load_object(reference, study.folder)
        if hasattr(own, "update") and hasattr(own, "compute"):
            return _computed(own, reference, updates)
        positional, keywords = _arguments(own, reference, offered)
        return own(*positional, **keywords)

    return added_to(result, study, compute)


def added_to(result: Mapping[str, float], study: Study, compute: Callable[[str], Any]) -> dict[str, float]:
    """What a user's metric gives beside its own value never replaces another: it gets that metric's name in front."""
    merged = dict(result)
    for name, reference in study.own_metrics.items():
        for key, value in as_metrics(compute(reference), name, reference).items():
            taken = key != name and (key in merged or key in study.own_metrics)
            merged[f"{name}_{key}" if taken else key] = value
    return merged


def _computed(own: Any, reference: str, updates: Updates | None) -> Any:
    if not updates:
        raise InputError(f"{reference}: this task has no tensors for a metric object. Wrap it in a function.")
    metric: Any = own() if inspect.isclass(own) else own
    metric.reset()
    for update in updates(metric):
        metric.update(*update)
    value = metric.compute()
    # A collection names its own results, the first of which stands for it.
    return {reference.rpartition(":")[2]: next(iter(value.values())), **value} if isinstance(value, dict) else value


def _arguments(function: Any, reference: str, offered: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    needed = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    meanings = {each.name: meaning for each in needed if (meaning := _meaning(each.name, offered))}
    left = [name for name in list(offered)[:2] if name not in meanings.values()]
    positional, keywords = [], {}
    for each in needed:
        if each.name not in meanings and not left:
            raise InputError(f"{reference}: nothing is known for its argument {each.name}. Use: {', '.join(offered)}.")
        value = offered[meanings.get(each.name) or left.pop(0)]
        if each.kind is each.KEYWORD_ONLY:
            keywords[each.name] = value
        else:
            positional.append(value)
    return positional, keywords


def _meaning(name: str, offered: Mapping[str, Any]) -> str | None:
    fitting = (meaning for meaning, pattern in _MEANINGS.items() if re.search(pattern, name.lower()))
    return name if name in offered else next((meaning for meaning in fitting if meaning in offered), None)
