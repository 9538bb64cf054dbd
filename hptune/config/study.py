"""A study file, validated: first by itself, then against its data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hptune.config.code import is_reference
from hptune.config.document import Document
from hptune.config.embedding import EMBEDDING
from hptune.config.errors import InputError, refuse, suggestion
from hptune.config.parameters import OTHER_NAMES, without_clashes
from hptune.config.params import holds_search, parse_space
from hptune.config.paths import model_folder
from hptune.config.schema import StudySpec, validated
from hptune.config.space import Range, Space
from hptune.config.task import DataFacts, Metric, TaskDescription

TASKS: dict[str, TaskDescription] = {task.name: task for task in (EMBEDDING,)}


@dataclass(frozen=True)
class Study:
    """Everything that a study file decides. It holds no storage URL, so it is safe to pass on."""

    spec: StudySpec
    document: Document
    task: TaskDescription
    space: Space
    metric: Metric

    @property
    def folder(self) -> Path:
        return self.document.folder

    def problem(self, parameter: str, text: str) -> str:
        return f"{self.document.place('params', parameter)}: params.{parameter} {text}"


def read_spec(document: Document) -> StudySpec:
    """Everything that can be checked before the data is read."""
    spec, problems = validated(StudySpec, document.expanded(), document)
    name, params = document.values.get("task"), document.values.get("params")
    name = spec.task if spec else name
    task = TASKS.get(name) if isinstance(name, str) else None
    if name is not None and not task:
        problems.append(f"{document.place('task')}: there is no task named {name}. {suggestion(name, TASKS)}")
    if task and isinstance(params, dict):
        problems += [
            f"{document.place('params', key)}: params.{key} is not a parameter of the {task.name} task. {hint}"
            for key in map(str, params)
            if (hint := _unknown(key, task))
        ]
    if task and spec and spec.data is None:
        problems.append(f"{document.origin}: the {task.name} task needs data. Add `data: {{train: FILE}}`.")
    refuse(problems)
    return spec


def _unknown(key: str, task: TaskDescription) -> str | None:
    if key in task.parameters or ("." in key and key.partition(".")[0] in task.components):
        return None
    hint = suggestion(key, [*task.parameters, *OTHER_NAMES])
    other = hint.removeprefix("Did you mean ").removesuffix("?")
    if other in OTHER_NAMES:
        return f"Did you mean {OTHER_NAMES[other]}?"
    return suggestion(key, task.parameters)


def build_study(spec: StudySpec, document: Document, data: DataFacts) -> Study:
    task = TASKS[spec.task]
    metric = _metric(spec, task, data, document)
    params: dict[str, Any] = spec.params or {}
    if not holds_search(params):
        params = {**without_clashes(task.recommended_space(data, metric), params), **params}
    recommended = without_clashes(task.recommended(data), params)
    space = parse_space(params, task.parameters, recommended, lambda name: document.place("params", name))
    study = Study(spec, document, task, space, metric)
    problems = [*task.problems(space, data, metric), *_space_problems(study)]
    refuse(study.problem(name, text) for name, text in problems)
    return study


def _metric(spec: StudySpec, task: TaskDescription, data: DataFacts, document: Document) -> Metric:
    if spec.metric and is_reference(spec.metric):
        if spec.direction is None:
            raise InputError(
                f"{document.place('metric')}: hptune cannot know whether more of {spec.metric} is better. "
                "Add `direction: maximize` or `direction: minimize`."
            )
        return Metric(spec.metric.rpartition(":")[2], spec.direction, spec.metric)
    try:
        metric = task.metric(spec.metric, data)
    except ValueError as error:
        raise InputError(f"{document.place('metric')}: {error}") from None
    return Metric(metric.name, spec.direction or metric.direction)


def _space_problems(study: Study) -> Iterator[tuple[str, str]]:
    limit = study.spec.search.total_epochs
    for branch in study.space.branches:
        domain = branch.domain
        if isinstance(domain, Range):
            if study.spec.search.sampler.name == "grid" and not domain.finite:
                yield branch.name, "is continuous, so the grid sampler cannot list it. Add a `step`, or use `choices`."
        elif branch.name == "model":
            for name in domain:
                if (folder := model_folder(name, study.folder)) and not folder.is_dir():
                    yield "model", f"names the folder {folder}, which does not exist. Check the path."
    if limit and (epochs := study.space.defaults().get("epochs", 0)) > limit:
        yield "epochs", f"is {epochs}, so search.total_epochs ({limit}) cannot pay for one trial. Raise the budget."
