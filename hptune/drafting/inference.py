"""Infers a table's task and roles: by its columns' names, and where they say nothing, by what the columns hold."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from hptune.config.errors import InputError, refuse, suggestion
from hptune.config.study_keys import TASKS
from hptune.config.task import Shape
from hptune.data.cells import as_binary, as_number
from hptune.data.roles import assign_roles, is_index, is_named_for, plain_name, position_of
from hptune.data.table import Table

Kind = Literal["text", "class", "binary", "grade", "number", "other"]
"""A grade is one of a few whole numbers: a class, or a score."""

_SAMPLE = 2000
_CLASSES = ("class", "binary", "grade")
_BY_PREFERENCE = ("embedding", "classification", "seq2seq", "causal_lm")


@dataclass(frozen=True)
class Reading:
    task: str
    positions: dict[str, int]
    by_name: bool


def infer(table: Table, task: str | None, given: Mapping[str, int | str]) -> Reading:
    kinds = [_kind(table, at) for at in range(len(table.columns))]
    roles = {
        role: None
        for own in ([task] if task else _BY_PREFERENCE)
        for shape in TASKS[own].shapes
        for role in shape.roles
    }
    refuse(
        f"--columns: {role} is no role{f' of {task}' * bool(task)}. {suggestion(role, roles)}"
        for role in given
        if role not in roles
    )
    fixed = {role: position_of(table, f"--columns {role}", name) for role, name in given.items()}
    named = _by_name(table, task, fixed, kinds)
    # A text column by itself is a language model's data only if nothing else could be meant.
    others = [at for at, kind in enumerate(kinds) if kind != "other"]
    if named and (task or fixed or len(named[0].positions) > 1 or len(others) <= 1):
        return _preferred(table, named)
    positions = _by_content(table, task, fixed, kinds)
    if not (readings := _by_name(table, task, positions, kinds)):
        raise _unclear(table, task)
    return Reading(_preferred(table, readings).task, positions, by_name=False)


def _kind(table: Table, at: int) -> Kind:
    name = str(table.name(at))
    if table.holds_lists(at):
        return "class"
    if (
        table.columns[at] is None
        or (table.names and is_index(name))
        or re.search(r"(^|[\W_])(id|idx|index)$", name, re.I)
    ):
        return "other"
    try:
        column = pc.utf8_trim_whitespace(table.text(at))
    except InputError:
        return "other"
    column = column.filter(pc.not_equal(column, ""))
    distinct = pc.unique(column)
    cells = distinct[:_SAMPLE].to_pylist()
    if len(distinct) < 2:
        return "other"
    if not any(math.isnan(as_binary(cell)) for cell in cells):
        return "binary"
    numbers = np.array([as_number(cell.replace(",", ".")) for cell in cells])
    repeats = len(distinct) <= len(column) / 2
    if np.isfinite(numbers).mean() > 0.9:
        if np.nanmax(numbers % 1) > 0:
            return "number"
        return (
            "grade"
            if repeats
            else "other"
            if len(distinct) == len(column) and (np.diff(numbers) > 0).all()
            else "number"
        )
    words = np.median([len(cell.split()) for cell in cells])
    if repeats and words <= 4 and len(distinct) <= max(len(column) / 5, 10):
        return "class"
    # Dates, codes and addresses have no spaces, but nor has Chinese.
    return "other" if words == 1 and all(re.fullmatch(r"[!-~]*\d[!-~]*", cell[:200]) for cell in cells) else "text"


def _by_name(table: Table, task: str | None, fixed: Mapping[str, int], kinds: list[Kind]) -> list[Reading]:
    """The readings that use the most columns, at most one for each task."""
    readings, refusals = [], []
    for name in [task] if task else _BY_PREFERENCE:
        shapes = [shape for shape in TASKS[name].shapes if shape.source == "table" and shape.labels != "set"]
        try:
            shape, positions = assign_roles(table, fixed, shapes)
        except InputError as error:
            refusals.append(error)
            continue
        if task or _suits(name, shape, positions, fixed, kinds):
            readings.append(Reading(name, positions, by_name=True))
    label = next((own.positions["label"] for own in readings if "label" in own.positions), None)
    if label is not None and "label" not in fixed and kinds[label] == "number":
        return _by_name(table, task, {**fixed, "score": label}, kinds)
    if clash := next((error for error in refusals if "cannot tell the columns' roles" not in str(error)), None):
        raise clash
    return [own for own in readings if len(own.positions) == max(len(each.positions) for each in readings)]


def _suits(task: str, shape: Shape, positions: Mapping[str, int], fixed: Mapping[str, int], kinds: list[Kind]) -> bool:
    if task == "embedding" and "label" in positions:
        return shape.labels == "binary" and kinds[positions["label"]] == "binary"
    if "label" in positions and "label" not in fixed:
        return kinds[positions["label"]] != "text"
    return True


def _preferred(table: Table, readings: list[Reading]) -> Reading:
    by_task = {own.task: own for own in readings}
    if "seq2seq" in by_task and "classification" not in by_task:
        if "embedding" in by_task:
            raise InputError(
                f"{table.origin}: the second text could be one to find or one to write. "
                "Add --task embedding to find it, or --task seq2seq or --task causal_lm to write it."
            )
        names = {plain_name(str(table.name(at))) for at in by_task["seq2seq"].positions.values()}
        return by_task["causal_lm" if names & {"prompt", "completion", "instruction"} else "seq2seq"]
    return readings[0]


def _by_content(table: Table, task: str | None, fixed: Mapping[str, int], kinds: list[Kind]) -> dict[str, int]:
    """Texts take their roles in the order of their columns."""
    free = [at for at in range(len(kinds)) if at not in fixed.values()]
    texts = [at for at in free if kinds[at] == "text"]
    targets = [at for at in free if kinds[at] in (*_CLASSES, "number")]
    targets = [
        at for at in targets if any(is_named_for(role, table.name(at)) for role in ("label", "score"))
    ] or targets
    target = {role: at for role, at in fixed.items() if role in ("label", "score")}
    if len(target) < len(fixed) or not texts or (len(targets) > 1 and not target):
        raise _unclear(table, task)
    if task in ("seq2seq", "causal_lm"):
        if len(texts) == 1 and targets:
            return {"source": texts[0], "target": targets[0]}
        roles: tuple[str, ...] = ("source", "target") if len(texts) > 1 else ("text",)
    elif target or targets:
        target = target or {_target_role(table, task, targets[0], kinds[targets[0]], len(texts)): targets[0]}
        roles = ("text", "text_pair")[: len(texts)]
    elif task is None and len(texts) > 1:
        raise InputError(
            f"{table.origin}: it holds {len(texts)} texts in a row and no label. Add --task embedding if the second "
            "is to be found from the first, or --task seq2seq or --task causal_lm if it is to be written."
        )
    else:
        roles = ("anchor", "positive", "negative")[: len(texts)] if task else ("text",)
    if len(roles) != len(texts):
        raise _unclear(table, task)
    return {**dict(zip(roles, texts, strict=True)), **target}


def _target_role(table: Table, task: str | None, at: int, kind: Kind, texts: int) -> str:
    name = table.name(at)
    if kind == "number" or is_named_for("score", name) or (kind, task, texts) == ("grade", "embedding", 2):
        return "score"
    if kind == "grade" and texts == 2 and not is_named_for("label", name):
        raise InputError(
            f"{table.origin}: the whole numbers in column {name} could be scores or classes. "
            f"Add --columns score={name} or --columns label={name}."
        )
    return "label"


def _unclear(table: Table, task: str | None) -> InputError:
    count = len(table.columns)
    holds = f"the columns are {', '.join(table.names)}" if table.names else f"there are {count} columns and no header"
    shapes = [shape for name in ([task] if task else _BY_PREFERENCE) for shape in TASKS[name].shapes]
    roles = "; ".join(dict.fromkeys(", ".join(shape.roles) for shape in shapes))
    example = next((shape for shape in shapes if len(shape.roles) == min(count, 2)), shapes[0])
    flag = ",".join(f"{role}={table.name(at)}" for at, role in enumerate(example.roles[:count]))
    return InputError(
        f"{table.origin}: cannot tell the columns' roles: {holds}. Name them with --columns, "
        f"as in --columns {flag!r}. The roles that go together: {roles}."
    )
