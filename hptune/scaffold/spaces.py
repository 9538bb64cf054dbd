"""Fills in a draft's search space, with no value in it that the study would refuse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hptune.auto.base_models import AUTO
from hptune.config.aliases import resolve_aliases
from hptune.config.document import Document
from hptune.config.schema import DEFAULT_TRIALS
from hptune.config.secrets import Secrets
from hptune.config.study import Study
from hptune.core.errors import InputError, ProblemList
from hptune.data.dataset import Dataset
from hptune.data.shapes import DataTraits
from hptune.scaffold.draft import Draft
from hptune.study.build import build_study, parse_params
from hptune.study.validate import parse_valid_keys
from hptune.tasks.registry import TASKS


def _build(values: Mapping[str, Any], data: DataTraits | None) -> Study:
    document = Document({"name": "study", **values}, Path.cwd(), origin="")
    spec, task, _ = parse_valid_keys(document, problems := ProblemList())
    problems.raise_if_any()
    return build_study(spec, task, parse_params(spec, task, document), document, data, Secrets.of(document, ()))


def add_search(dataset: Dataset, draft: Draft, model: str | None) -> None:
    """Writes out what the task recommends, beside any parameters that were carried over."""
    data, task = dataset.traits, TASKS[draft.values["task"]]
    if imported := "params" in draft.values:
        draft.values["params"] = resolve_aliases(draft.values["params"], task.aliases)
        drop_invalid_params(draft, draft.values, data)
    else:
        _add_starting_values(dataset, draft, model)
    if model:
        draft.values["params"]["model"] = model
    study, carried = _build(draft.values, data), draft.values["params"]
    shown = [name for name, parameter in study.task.parameters.items() if parameter.shown_by_init]
    added = {name: study.params[name] for name in shown if name in study.params and name not in carried}
    if study.recipe:
        # The length of a run and the ranges follow from the models that screening picks.
        added = {}
        draft.comments["params", "model"] = "hptune screens base models, and sizes the search to them"
    if imported:
        draft.comments |= {("params", name): "hptune's default" for name in added}
        if "optimizer" in carried:
            draft.said.append("Note: `hptune check` looks the optimizers' names up in torch.")
        if searched := [branch.name for branch in study.space.searched if branch.name in added]:
            draft.said.append(f"Note: no range was carried over, so hptune's own are searched: {', '.join(searched)}.")
    params = {**added, **carried}
    draft.values["params"] = {name: params[name] for name in [*shown, *params] if name in params}
    draft.values |= {"metric": study.metric.name, "search": {"trials": DEFAULT_TRIALS}}
    others = [name for name in study.task.metrics(data) if name not in (study.metric.name, *study.task.costs)]
    draft.comments["metric",] = f"or {', '.join(others)}"


def _add_starting_values(dataset: Dataset, draft: Draft, model: str | None) -> None:
    task, labels = TASKS[draft.values["task"]], dataset.balance("train")["labels"] or {}
    params, metric = task.for_new_study(list(labels.values()), dataset.shapes["train"])
    if task.has_auto_model and model in (None, AUTO):
        params = {"model": AUTO, **{name: value for name, value in params.items() if name != "head"}}
    elif model:
        params = task.for_chosen_model(params, model, dataset.shapes["train"])
    draft.values["params"] = params
    if metric and "metric" not in draft.values:
        draft.values["metric"] = metric
        common, count = next(iter(labels.items()))
        share = f"{count / sum(labels.values()):.0%} of the rows are {common}"
        draft.said.append(f"Note: {share}, so accuracy would say little. The metric is {metric}, with class weights.")


def drop_invalid_params(draft: Draft, study: Mapping[str, Any], data: DataTraits | None) -> None:
    """Tries the draft's parameters in that study one at a time, and lists each value or choice that it refuses."""
    kept: dict[str, Any] = {}

    def problem(name: str, value: Any) -> str | None:
        try:
            _build({**study, "params": {**kept, name: value}}, data)
        except InputError as error:
            return str(error.problems[0]).splitlines()[0]
        return None

    # A parameter with conditions comes after those that they name.
    for name, written in sorted(draft.values["params"].items(), key=lambda item: "'when'" in repr(item[1])):
        if isinstance(written, dict) and isinstance(written.get("choices"), list) and problem(name, written):
            tried = {repr(choice): (choice, problem(name, {"choices": [choice]})) for choice in written["choices"]}
            draft.not_carried += [f"{name}: {choice} is left out, as {why}" for choice, why in tried.values() if why]
            written = {**written, "choices": [choice for choice, why in tried.values() if not why]}
            if tried and not written["choices"]:
                continue
        if why := problem(name, written):
            draft.not_carried.append(f"{name}: it is left out, as {why}")
        else:
            kept[name] = written
    draft.values["params"] = kept
