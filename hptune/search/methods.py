"""Optuna's samplers and pruners by the names that a study file gives them."""

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from optuna import pruners, samplers

from hptune.config.document import Document
from hptune.config.schema import Method, StudySpec
from hptune.config.space import Range, Space
from hptune.config.study import Study
from hptune.core.errors import Problem, suggestion
from hptune.search.promotion import PromotionRules

STARTUP_TRIALS = 5
SAMPLERS: dict[str, Callable[..., samplers.BaseSampler]] = {
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    # No setting is ever tried twice, so random draws from a finite space visit its grid in a seeded order.
    # Optuna's own grid knows nothing of conditions.
    "grid": samplers.RandomSampler,
    "qmc": samplers.QMCSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "nsga2": samplers.NSGAIISampler,
}
PRUNERS: dict[str, Callable[..., Any]] = {
    "promote": PromotionRules,
    "median": pruners.MedianPruner,
    "percentile": pruners.PercentilePruner,
    "hyperband": pruners.HyperbandPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "none": pruners.NopPruner,
}


@contextmanager
def quiet_optuna() -> Iterator[None]:
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def make_sampler(method: Method, seed: int, **defaults: Any) -> samplers.BaseSampler:
    if method.name == "tpe":
        defaults = {"n_startup_trials": STARTUP_TRIALS, **defaults}
    arguments = {name: value for name, value in method.arguments.items() if name not in extra_arguments(method)}
    return SAMPLERS[method.name](**{**defaults, **arguments, "seed": seed})


def extra_arguments(method: Method) -> dict[str, float]:
    """The arguments that hptune adds to a sampler: the strength of the prior, and of the spacing between trials."""
    defaults = {"tpe": {"prior": 1.0, "spacing": 1.0}, "gp": {"prior": 1.0}}.get(method.name, {})
    return {name: method.arguments.get(name, default) for name, default in defaults.items()}


def make_pruner(method: Method, space: Space | None, folds: int | None = None) -> Any:
    defaults = {"percentile": {"percentile": 25}, "halving": {"min_resource": 1}}.get(method.name, {})
    if method.name == "hyperband" and space and (steps := folds or max_steps(space)):
        defaults = {"max_resource": steps}
    return PRUNERS[method.name](**{**defaults, **method.arguments})


def unpruned_first_trials(method: Method) -> float:
    """How many trials run to the end before the pruner stops any."""
    if method.name in ("median", "percentile"):
        default = inspect.signature(PRUNERS[method.name]).parameters["n_startup_trials"].default
        return method.arguments.get("n_startup_trials", default)
    return math.inf if method.name == "none" else 0


def steps_per_epoch(study: Study) -> int:
    return study.space.defaults().get("evals_per_epoch", 1) if study.task.uses_training_loop else 1


def max_steps(space: Space) -> int | None:
    """The number of evaluations in the longest possible run, if the space declares `epochs`."""
    domains = [branch.domain for branch in space.branches if branch.name == "epochs"]
    epochs = [value for domain in domains for value in ([domain.high] if isinstance(domain, Range) else domain)]
    return int(max(epochs) * space.defaults().get("evals_per_epoch", 1)) if epochs else None


def method_problems(spec: StudySpec, document: Document, space: Space | None) -> list[Problem]:
    sampler, pruner = spec.search.sampler, spec.search.pruner
    with quiet_optuna():
        errors = {
            "sampler": _cause_and_fix(sampler, SAMPLERS, lambda: make_sampler(sampler, 0)),
            "pruner": _cause_and_fix(pruner, PRUNERS, lambda: make_pruner(pruner, space)),
        }
    if sampler.name == "cmaes" and len(spec.metric) > 1:
        errors["sampler"] = "cannot be cmaes, which follows one metric.", "Use tpe, gp or nsga2."
    found = {key: (cause, fix) for key, (cause, fix) in errors.items() if cause}
    return [Problem(document.place("search", key), f"search.{key} {cause}", fix) for key, (cause, fix) in found.items()]


def _cause_and_fix(
    method: Method, classes: Mapping[str, Callable[..., Any]], build: Callable[[], object]
) -> tuple[str, str]:
    """Both are empty if the sampler or pruner is valid."""
    if method.name not in classes:
        return f"cannot be {method.name}.", suggestion(method.name, classes)
    accepted = inspect.signature(classes[method.name]).parameters
    for name, value in method.arguments.items():
        if name in extra_arguments(method):
            if not isinstance(value, int | float) or value < 0:
                return f"{method.name} needs {name} to be a number from 0, not {value!r}.", ""
        elif name not in accepted:
            offered = [key for key in accepted if key != "seed"]
            return f"{method.name} has no argument {name}.", suggestion(name, offered)
        elif isinstance(accepted[name].default, int | float) and not isinstance(value, int | float):
            return f"{method.name} needs {name} to be like {accepted[name].default}, not {value!r}.", ""
    try:
        build()
    except (TypeError, ValueError) as error:
        return f"{method.name} refuses its arguments: {error}", ""
    return "", ""
