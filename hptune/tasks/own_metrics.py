"""Calls a user's metrics: functions, whose arguments go by name, or objects in the style of torchmetrics."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hptune.config.code import load_object
from hptune.config.errors import InputError
from hptune.config.study import Study
from hptune.tasks.results import as_metrics

_OTHER_NAMES = {
    "predictions": "prediction preds pred y_pred y_hat outputs output out hypotheses hyps",
    "targets": "target labels label references reference refs y_true y gold truth",
    "probabilities": "probs y_score y_prob y_proba scores",
}


def own_metrics(study: Study, offered: Mapping[str, Any], updates: Iterable[Sequence[Any]] = ()) -> dict[str, float]:
    """An argument with an unknown name takes the first of `offered` that is left. `updates` feed a metric object."""
    result: dict[str, float] = {}
    for name, reference in study.own_metrics.items():
        own = load_object(reference, study.folder)
        if hasattr(own, "update") and hasattr(own, "compute"):
            value = _computed(own, reference, updates)
        else:
            positional, keywords = _arguments(own, reference, offered)
            value = own(*positional, **keywords)
        result |= as_metrics(value, name, reference)
    return result


def _computed(own: Any, reference: str, updates: Iterable[Sequence[Any]]) -> Any:
    if not updates:
        raise InputError(f"{reference}: this task has no tensors for a metric object. Wrap it in a function.")
    metric: Any = own() if inspect.isclass(own) else own
    metric.reset()
    for update in updates:
        metric.update(*update)
    value = metric.compute()
    # A collection names its own results, the first of which stands for it.
    return {reference.rpartition(":")[2]: next(iter(value.values())), **value} if isinstance(value, dict) else value


def _arguments(function: Any, reference: str, offered: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    meanings = {word: name for name in offered for word in (name, *_OTHER_NAMES.get(name, "").split())}
    needed = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    left = [name for name in list(offered)[:2] if name not in {meanings.get(each.name) for each in needed}]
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
