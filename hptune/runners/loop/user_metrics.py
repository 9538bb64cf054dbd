"""Calls a user's metrics: functions, whose arguments are matched by name, or objects in the style of torchmetrics."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hptune.config.study import Study
from hptune.core.errors import InputError
from hptune.core.metric_arguments import argument_roles, required_arguments, takes_targets_first
from hptune.core.user_code import load_object
from hptune.runners.user_calls import as_metrics

Updates = Callable[[Any], Iterable[Sequence[Any]]]
"""Gives the outputs and targets to feed a metric object, batch by batch."""


def check_user_metrics(study: Study, available: Sequence[str]) -> None:
    """Raises InputError for a function whose argument names do not say which of `available` they take."""
    for reference in study.user_metrics.values():
        metric = load_object(reference, study.folder)
        if not _is_metric_object(metric):
            argument_roles(metric, reference, available)


def takes_predictions(study: Study, available: Sequence[str]) -> bool:
    """Whether the names of some function's arguments ask for the predictions among `available`."""
    for reference in study.user_metrics.values():
        metric = load_object(reference, study.folder)
        # `check_user_metrics` reports a function whose arguments cannot be told.
        with suppress(InputError):
            if not _is_metric_object(metric) and "predictions" in argument_roles(metric, reference, available).values():
                return True
    return False


def with_user_metrics(
    study: Study, result: Mapping[str, float], available: Mapping[str, Any], updates: Updates | None = None
) -> dict[str, float]:
    """Adds the user's metrics to `result`. A function is given the values in `available` that it names."""

    def compute(metric: Any, reference: str) -> Any:
        if _is_metric_object(metric):
            return _compute_object(metric, reference, updates)
        roles = argument_roles(metric, reference, list(available))
        values = {argument.name: available[roles[argument.name]] for argument in required_arguments(metric)}
        call = inspect.BoundArguments(inspect.signature(metric), OrderedDict(values))
        return metric(*call.args, **call.kwargs)

    return merge_user_metrics(study, result, compute)


def merge_user_metrics(study: Study, result: Mapping[str, float], compute: Callable[..., Any]) -> dict[str, float]:
    """Adds `compute(metric, reference)` for each metric. An extra value whose name is taken gets a prefix."""
    merged = dict(result)
    for name, reference in study.user_metrics.items():
        computed = compute(load_object(reference, study.folder), reference)
        for key, value in as_metrics(computed, name, reference).items():
            taken = key != name and (key in merged or key in study.user_metrics)
            merged[f"{name}_{key}" if taken else key] = value
    return merged


def _is_metric_object(metric: Any) -> bool:
    return hasattr(metric, "update") and hasattr(metric, "compute")


def _compute_object(metric: Any, reference: str, updates: Updates | None) -> Any:
    if not updates:
        raise InputError("this task has no tensors for a metric object.", "Wrap it in a function.", place=reference)
    if inspect.isclass(metric):
        metric = metric()
    metric.reset()
    targets_first = takes_targets_first(metric.update)
    for update in updates(metric):
        metric.update(*(reversed(update) if targets_first else update))
    value = metric.compute()
    # A collection names its results, and the first is its main one.
    return {reference.rpartition(":")[2]: next(iter(value.values())), **value} if isinstance(value, dict) else value
