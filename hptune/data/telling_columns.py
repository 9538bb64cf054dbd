"""Recognizes the columns without a role that say a row's split, its group, or whether it is any good."""

import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.schema import DataSpec
from hptune.config.yaml_text import inline
from hptune.core.errors import InputError, Problem
from hptune.data.column_names import is_index
from hptune.data.roles import is_named_for, unused_columns
from hptune.data.row_keys import key_positions, plain_value, split_named
from hptune.data.table import Table

_GOOD = re.compile(r"accept(ed)?|approved?|keep|kept|good|correct|valid|ok(ay)?|pass(ed)?|(thumbs.?)?up|include|chosen")
_BAD = re.compile(
    r"reject(ed)?|ignored?|discard(ed)?|drop(ped)?|skip(ped)?|bad|incorrect|wrong|invalid|fail(ed)?|(thumbs.?)?down"
    r"|excluded?|deleted?|removed?|declined|denied"
)
_FLAG_NAME = re.compile(
    rf"\b({_GOOD.pattern}|{_BAD.pattern}|flagged|unclear|cancell?ed|mislabell?ed|verified(?! purchase)"
    r"|test|holdout|is train(ing)?)\b"
)
_REVIEW_NAME = re.compile(r"\b(review (status|result|decision)|annotation|label|qa|qc)\b")
_FEEDBACK_NAME = re.compile(r"\b(feedback|rating|thumbs?|vote)\b")
_SPLIT_NAME = re.compile(r"\b(split|set|subset|partition|fold)\b")
_ID_NAME = re.compile(
    r"\b(id|uuid|guid)$|^id\b|^(user|customer|patient|author|speaker|session|thread|group)(id|name)?$"
)
_ANNOTATION_ID = re.compile(r"annotator|labell?er|rater|worker|^_")
_MAX_VALUES, _MIN_GROUPS = 8, 5


class Verdicts(NamedTuple):
    """A column that marks rows as good or bad."""

    name: str | int
    counts: dict[str, int]
    good: list[str]
    """The values to keep, as far as their words tell."""
    is_plain: bool
    """Whether it is surely about the annotation, and not about what the text describes."""


def free_columns(table: Table, positions: Mapping[str, int], spec: DataSpec) -> list[int]:
    """Those that neither a role nor a key uses."""
    named = key_positions(table, spec).values()
    return [n for n in unused_columns(table, positions) if n not in named and not is_index(table.name(n))]


def _words(name: object) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)[:200]))).lower()


def _text(table: Table, position: int) -> pa.Array:
    """Blank for a column of lists, objects or bytes."""
    try:
        return pc.utf8_trim_whitespace(table.text(position))
    except InputError:
        return pa.array([""] * len(table.lines))


def _few_values(table: Table, position: int) -> dict[str, int]:
    """How many rows have each value. It is empty for a column with many."""
    if len(set(table.sample_texts(position))) > _MAX_VALUES:
        return {}
    counts = pc.value_counts(_text(table, position))
    return {entry["values"]: entry["counts"] for entry in counts.to_pylist()} if len(counts) <= _MAX_VALUES else {}


def _repeats_label(table: Table, position: int, positions: Mapping[str, int]) -> bool:
    """Whether it is the label under another name, such as its id or its text."""
    if "label" not in positions:
        return False
    pairs = pa.table([_text(table, positions["label"]), _text(table, position)], ["label", "other"])
    return len(pairs.group_by(["label", "other"]).aggregate([])) == len(pc.unique(pairs["label"]))


def marked_splits(table: Table, position: int) -> dict[str, int]:
    """If the column holds the names of splits, how many rows each has."""
    counts, marked = _few_values(table, position), dict[str, int]()
    for value, count in counts.items():
        if split := split_named(value):
            marked[split] = marked.get(split, 0) + count
    # A topic may be "train", and an environment "dev" or "test".
    by_cells = "train" in marked and len(marked) > 1 and sum(marked.values()) > 0.8 * len(table.lines)
    name = table.name(position)
    return marked if (by_cells and not is_named_for("label", name)) or _SPLIT_NAME.search(_words(name)) else {}


def verdicts(table: Table, free: Sequence[int], positions: Mapping[str, int]) -> Iterator[Verdicts]:
    for position in free:
        counts, name = _few_values(table, position), table.name(position)
        values, words = {value: plain_value(value) for value in counts if value}, _words(name)
        good = [value for value, plain in values.items() if _GOOD.fullmatch(plain)]
        bad = [value for value, plain in values.items() if _BAD.fullmatch(plain)]
        if set(values.values()) == {"0", "1"}:
            # Beside a prompt and its completion, a label says whether the completion is a good one.
            is_rating = words == "label" and positions.keys() & {"target", "messages"}
            if (is_rating or _FLAG_NAME.search(words)) and not _repeats_label(table, position, positions):
                keeps = (
                    "1"
                    if is_rating or any(map(_GOOD.fullmatch, words.split())) or re.search("verified|train", words)
                    else "0"
                )
                yield Verdicts(name, counts, [value for value in values if values[value] == keeps], False)
        elif bad and set(values.values()) <= {"accept", "reject", "ignore"}:
            # A paper or a loan is accepted or rejected too.
            is_annotation = words in ("answer", "status", "verdict") or _REVIEW_NAME.search(words)
            yield Verdicts(name, counts, good, bool(good and is_annotation) and "" not in counts)
        elif set(values.values()) == {"positive", "negative"} and _FEEDBACK_NAME.search(words):
            if positions.keys() & {"target", "messages"}:
                yield Verdicts(name, counts, [value for value in values if values[value] == "positive"], False)
        elif bad and (good or len(bad) == len(values)) and not _repeats_label(table, position, positions):
            is_plain = len(good) + len(bad) == len(counts) and bool(good and _REVIEW_NAME.search(words))
            yield Verdicts(name, counts, good or [value for value in counts if value not in bad], is_plain)


def repeating_ids(table: Table, free: Sequence[int], positions: Mapping[str, int]) -> list[str | int]:
    """The names of the columns of ids that several rows share, the one with the largest groups first."""
    groups = {}
    for position in free:
        if _ID_NAME.search(_words(name := table.name(position))) and not _ANNOTATION_ID.search(str(name).lower()):
            ids = (column := _text(table, position)).filter(pc.not_equal(column, ""))
            if _MIN_GROUPS <= (count := len(pc.unique(ids))) < len(ids):
                groups[position] = count
    ids = [position for position in groups if not _repeats_label(table, position, positions)]
    return list(map(table.name, sorted(ids, key=groups.__getitem__)))


def ignored_marks(table: Table, positions: Mapping[str, int], spec: DataSpec, split: str) -> Iterator[Problem]:
    """Why a new study may not use all of these rows."""
    free = free_columns(table, positions, spec)
    for position in free if split == "train" and spec.split_by is None else ():
        if count := marked_splits(table, position).get("test"):
            name = table.name(position)
            cause = f"column {name} marks {count:,} rows as test rows, and they would be trained on."
            fix = f"Add `split_by: {inline(name)}` under `data`, or choose the rows with `where`."
            flag_fix = f"Add --split-by {quote(str(name))}, or choose rows with --where."
            if not all(map(split_named, values := _few_values(table, position))):
                # `split_by` would refuse the rows that name no split.
                others = [value for value in values if split_named(value) != "test"]
                fix = f"Leave them out with `where: {inline({name: others})}` under `data`."
                flag_fix = f"Leave them out with {_where_flags(name, others)}."
            yield Problem(table.origin, cause, fix, flag_fix)
    for name, counts, good, _ in verdicts(table, free, positions):
        shown = ", ".join(f"{count:,} {value or 'blank'}" for value, count in counts.items())
        cause = f"column {name} seems to mark rows as good or bad ({shown}), and all would be used alike."
        choices = [values for values in (good, list(counts)) if values]
        keys = " or ".join(f"`where: {inline({name: values})}`" for values in choices)
        flags = " or ".join(_where_flags(name, values) for values in choices)
        yield Problem(
            table.origin, cause, f"Say which to use: under `data`, add {keys}.", f"Say which to use: add {flags}."
        )


def _where_flags(name: str | int, values: Sequence[str]) -> str:
    return " ".join(f"--where {quote(f'{name}={value}')}" for value in values)
