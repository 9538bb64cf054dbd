"""A study file, validated: first by itself, then against its data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from hptune.auto.candidates import asks_for_auto, auto_problems, model_defaults
from hptune.auto.shortlist import Shortlist
from hptune.config.document import Document
from hptune.config.parameters import BadValue
from hptune.config.paths import model_folder, names_model
from hptune.config.schema import StudySpec
from hptune.config.secrets import Secrets
from hptune.config.space import Choices, Range, Space
from hptune.config.space_parser import (
    Branches,
    assemble_space,
    holds_search,
    moves_a_bound,
    parse_branches,
    with_range_type,
)
from hptune.config.study import Study
from hptune.core.errors import BadParameter, InputError, Problem, raise_problems, suggestion
from hptune.core.metrics import Direction, Goals, Metric
from hptune.core.user_code import is_reference
from hptune.data.shapes import DataTraits
from hptune.models.model_trust import KEY_FIX, why_untrusted
from hptune.study.learning_rates import rate_range, recommended_rate, with_rates
from hptune.study.variables import with_hidden_params
from hptune.tasks.base import TaskSpec
from hptune.tasks.registry import TRAINING_ONLY
from hptune.training.parameters import without_clashes


def _written_params(spec: StudySpec, task: TaskSpec) -> dict[str, Any]:
    """The entries of `params` that stand by themselves. A single bound needs the recommended range."""
    params = spec.params or {}
    if not task.uses_training_loop:
        return params
    return {
        name: with_range_type(written, kind) if (kind := task.range_type(name, params)) else written
        for name, written in params.items()
        if not moves_a_bound(written)
    }


def parse_params(spec: StudySpec, task: TaskSpec, document: Document) -> Branches:
    return parse_branches(_written_params(spec, task), task.parameters, partial(document.place, "params"))


def build_study(
    spec: StudySpec,
    task: TaskSpec,
    parsed: Branches,
    document: Document,
    data: DataTraits | None,
    secrets: Secrets,
    shortlist: Shortlist | None = None,
    adds_model_defaults: bool = True,
) -> Study:
    """Adds what the task recommends to the `parsed` parameters, and checks the result."""
    goals = _goals(spec, task, data, document)
    written = params = _written_params(spec, task)
    recommended: dict[str, Any] = {}
    place, recipe = partial(document.place, "params"), None

    def assemble() -> Space:
        added = {name: value for name, value in params.items() if name not in written or value != written[name]}
        branches = parsed | parse_branches(added, task.parameters, place)
        return assemble_space({name: branches[name] for name in params}, recommended, place)

    if data:
        # A run of no epochs has nothing to search.
        searches = holds_search(written) or written.get("epochs") == 0
        searched = {} if searches else task.recommended_space(goals.names)
        recommended = task.recommended(data)
        if task.has_auto_model and asks_for_auto(spec, document.folder):
            recipe = task.recipe(data, goals, written.keys())
            params = {**(shortlist or recipe).fixed, **written}
        if shortlist:
            params["model"] = shortlist.fixed["model"]
            searched = {} if searches else shortlist.searched
            recommended |= shortlist.defaults
        params = {**without_clashes(searched, params), **params}
        params |= {name: space for name, space in searched.items() if shortlist and name not in written}
        recommended = without_clashes(recommended, params)
        space = assemble()
        if not (shortlist and "lr" in shortlist.searched):
            recommended["lr"] = recommended_rate(task, space.defaults())
        if searches:
            params = {**params, "lr": with_rates(task, params, space)}
        else:
            params = {"lr": rate_range(recommended["lr"]), **params}
        for name, bound in (spec.params or {}).items():
            if moves_a_bound(bound):
                is_range = isinstance(params.get(name), dict) and "low" in params[name]
                params[name] = params[name] | bound if is_range and not searches else bound
        if adds_model_defaults:
            params = params | model_defaults(task, space, data, written)
    space = assemble()
    if shortlist:
        space = replace(space, unused_at_start=TRAINING_ONLY)
    study = Study(spec, document, task, space, goals, {**recommended, **params}, secrets, data, recipe, shortlist)
    bad = [problem for metric in goals.metrics for problem in task.problems(space, data, metric)] if data else []
    problems = [*map(study.locate, [*bad, *_space_problems(study)]), *auto_problems(study)]
    if not (study.awaits_screening or task.suggests_params):
        problems += _try_first_problems(study)
    if data:
        problems += _clashing_metrics(study, data)
    raise_problems([*problems, *task.study_problems(study)])
    return with_hidden_params(study)


def rebuild(study: Study, shortlist: Shortlist | None, adds_model_defaults: bool = True) -> Study:
    spec, task, document = study.spec, study.task, study.document
    parsed = parse_params(spec, task, document)
    rebuilt = build_study(spec, task, parsed, document, study.data, study.secrets, shortlist, adds_model_defaults)
    return replace(rebuilt, older_revision=study.older_revision)


def _clashing_metrics(study: Study, data: DataTraits) -> Iterator[Problem]:
    taken, place = {*study.task.metrics(data), *study.goals.names}, study.document.place("extra_metrics")
    for reference in dict.fromkeys(study.spec.extra_metrics):
        if (name := reference.rpartition(":")[2]) in taken and reference not in study.spec.metric:
            yield Problem(place, f"another metric is recorded as {name}.", f"Rename {reference}.")
        taken.add(name)


def _goals(spec: StudySpec, task: TaskSpec, data: DataTraits | None, document: Document) -> Goals:
    names: list[Any] = spec.metric or [None]
    if task.suggests_params and not spec.metric and len(spec.direction) > 1:
        names = [f"value_{index}" for index in range(len(spec.direction))]
    place = document.place("metric")
    if spec.direction and len(spec.direction) != len(names):
        raise InputError("give one direction for each metric, in the same order.", place=document.place("direction"))
    metrics = [_metric(name, direction, task, data, place) for name, direction in zip_longest(names, spec.direction)]
    if len({metric.name for metric in metrics}) < len(metrics):
        raise InputError("it lists a metric twice.", "Remove the repeat.", place=place)
    if data and (first := metrics[0].name) in task.costs and not metrics[0].function:
        fix = f"List a measure of quality first: `metric: [{task.metric(None, data).name}, {first}]`."
        raise InputError(f"the first metric picks each trial's best epoch, which {first} cannot.", fix, place=place)
    bounds = {}
    # A user's metric may return further numbers, whose names are known only once a trial has run.
    open_ended = bool(spec.extra_metrics) or any(metric.function for metric in metrics)
    for name, bound in spec.search.constraints.items():
        try:
            name = task.metric(name, data).name if data and not name.startswith("train_") else name
        except BadValue as error:
            if not open_ended:
                raise InputError(error.cause, error.fix, place=document.place("search", "constraints", name)) from None
        bounds[name] = bound.model_dump(exclude_none=True)
    return Goals(tuple(metrics), bounds)


def _metric(
    name: str | None, direction: Direction | None, task: TaskSpec, data: DataTraits | None, place: str
) -> Metric:
    if data is None or is_reference(name):
        if direction is None:
            fix = "Add `direction: maximize` or `direction: minimize`, or for several metrics a list of them."
            raise InputError(f"is more of {name or 'your score'} better, or less?", fix, place=place)
        return Metric(name.rpartition(":")[2], direction, name) if data and name else Metric(name or "score", direction)
    try:
        metric = task.metric(name, data)
    except BadValue as error:
        raise InputError(error.cause, error.fix, place=place) from None
    return Metric(metric.name, direction or metric.direction)


def _try_first_problems(study: Study) -> Iterator[Problem]:
    place, searched = study.document.place("search", "try_first"), study.space.searched
    for given in study.spec.search.try_first:
        for name in given.keys() - study.space.overlap(given).keys():
            found = f"search.try_first has {name}={given[name]}"
            branches = [branch for branch in searched if branch.name == name]
            if ranges := [f"{b.domain} when {b.condition}" if b.when else str(b.domain) for b in branches]:
                cause = f"{found}, which the search space does not hold there ({'; '.join(ranges)})."
                yield Problem(place, cause, "Change one of the two.")
            else:
                fix = suggestion(name, [branch.name for branch in searched])
                yield Problem(place, f"{found}, but {name} is not searched.", fix)


def _space_problems(study: Study) -> Iterator[BadParameter]:
    for branch in study.space.branches:
        name, domain = branch.name, branch.domain
        if branch.searched and isinstance(domain, Choices) and study.secrets.hide(list(domain)) != list(domain):
            cause = "has a secret among its choices, and choices are stored."
            yield BadParameter(name, cause, "Make it a fixed value.")
        if isinstance(domain, Range):
            if study.spec.search.sampler.name == "grid" and not domain.finite:
                cause = "is continuous, so the grid sampler cannot list it."
                yield BadParameter(name, cause, "Add a `step`, or use `choices`.")
        elif names_model(name) and study.task.uses_training_loop:
            for model in domain:
                if (folder := model_folder(model, study.folder)) and not folder.is_dir():
                    yield BadParameter(name, f"names the folder {folder}, which does not exist.", "Check the path.")
                elif folder and not study.spec.trust_remote_code and (reason := why_untrusted(folder)):
                    yield BadParameter(name, f"names {model}, where {reason}.", KEY_FIX)
    if (limit := study.spec.search.total_epochs) and (epochs := study.space.defaults().get("epochs", 0)) > limit:
        cause = f"is {epochs}, which is more than search.total_epochs ({limit})."
        yield BadParameter("epochs", cause, "Raise the budget.")
