"""Recognizes the exports of Label Studio, doccano and Prodigy, and reads each as a list of annotations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hptune.data.nested import parse_written_out
from hptune.data.table import Table

SPANS = "spans"
_LABEL_STUDIO_COLUMNS = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
_PRODIGY_COLUMNS = ("tokens", "options", "config", "_annotator_id", "_session_id", "_timestamp", "_is_binary")
_DOCCANO_LABELS = ("label", "labels", "cats", "categories", "entities")

Row = dict[str, Any]


@dataclass
class Annotation:
    line: int
    item: Any
    """What was annotated. Annotations of one item have to agree."""
    row: Row
    is_done: bool = True
    """False if it was cancelled, or nobody has annotated the item."""
    is_ground_truth: bool = False


@dataclass
class Export:
    tool: str
    annotations: list[Annotation]
    answers: list[str]
    """The columns known to hold what annotators chose: a list of classes or of spans."""
    bookkeeping: tuple[str, ...]
    """Columns about the work of annotating, which no model should learn from or be split by."""
    several_labels: bool = False
    """Whether the export says that an item may have several classes."""


def read_export(table: Table) -> Export | None:
    names = set(table.names or ())
    if names & {"annotations", "completions"} and task_data(table):
        return _label_studio(table)
    if {"annotation_id", "annotator"} <= names or _choice_columns(table):
        return _flat_label_studio(table)
    if "answer" in names and names & {"_input_hash", "_task_hash", "_view_id", "accept", SPANS}:
        return _prodigy(table)
    return _doccano(table) if names & {"text", "data"} else None


def task_data(table: Table) -> list[str]:
    """The keys under `data`, where Label Studio's JSON keeps what is shown to annotators."""
    cells = _sample(table, "data")
    return list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))


def holds_spans(cell: Any) -> bool:
    """[start, end, type], or an object with those."""
    first = cell[0] if isinstance(cell, list) and cell else None
    if isinstance(first, dict):
        return bool(first.keys() & {"start", "start_offset"} and first.keys() & {"label", "labels", "type"})
    return isinstance(first, list | tuple) and len(first) == 3 and all(str(bound).isdecimal() for bound in first[:2])


def is_turned_down(span: Any) -> bool:
    """Prodigy keeps the spans that an annotator has rejected."""
    return isinstance(span, dict) and span.get("answer") in ("reject", "ignore")


def plain_spans(spans: list[Any]) -> list[Any]:
    """Each as {start, end, label}, without the ids that differ between annotators. Its `text` can show a bad offset."""
    plain: list[Any] = []
    for span in spans:
        if is_turned_down(span):
            continue
        if isinstance(span, dict):
            bounds = {key: span.get(key, span.get(f"{key}_offset")) for key in ("start", "end")}
            labels = _chosen(span.get("labels", span.get("label", span.get("type")))) or [None]
            text = {"text": span["text"]} if "text" in span else {}
            plain += [{**bounds, "label": label, **text} for label in labels]
        else:
            plain.append(dict(zip(("start", "end", "label"), span, strict=True)) if holds_spans([span]) else span)
    return plain


def _rows(table: Table) -> Iterator[tuple[int, Row]]:
    cells = zip(*map(table.cells, range(len(table.columns))), strict=True)
    return zip(table.lines.tolist(), (dict(zip(table.names or (), row, strict=True)) for row in cells), strict=True)


def _sample(table: Table, name: str) -> list[Any]:
    return table.sample(table.names.index(name)) if table.names and name in table.names else []


def _parsed(cell: Any) -> Any:
    return parsed if isinstance(cell, str) and (parsed := parse_written_out(cell)) is not None else cell


def _objects(cell: Any) -> list[Row]:
    return [item for item in cell if isinstance(item, dict)] if isinstance(cell, list) else []


def _chosen(cell: Any) -> list[Any]:
    """The classes, numbers or spans in a cell: a plain one, or what Label Studio writes for a control."""
    match cell:
        case None | "":
            return []
        case list():
            return cell if holds_spans(cell) else [item for part in cell for item in _chosen(part)]
        case {"start": _}:
            # Choices that describe one region are no classes of the whole text.
            return [cell] if "labels" in cell else []
        case {"taxonomy": [*paths]}:
            return [" > ".join(map(str, _chosen(path))) for path in paths]
        case dict():
            return next((_chosen(cell[key]) for key in ("choices", "rating", "number", "text") if key in cell), [])
    return [str(cell)]


def _label_studio(table: Table) -> Export:
    """A model's `predictions` are never read."""
    works = [
        (line, task, work)
        for line, task in _rows(table)
        for work in _objects(task.get("annotations") or task.get("completions")) or [{"skipped": True}]
    ]
    results = [result for *_, work in works for result in _objects(work.get("result"))]
    answers = list(dict.fromkeys(str(result.get("from_name")) for result in results if _chosen(result.get("value"))))
    annotations = []
    for line, task, work in works:
        who = work.get("completed_by")
        row = {"id": task.get("id"), "annotator": who.get("email", who.get("id")) if isinstance(who, dict) else who}
        row |= {"created_at": work.get("created_at"), **(task["data"] if isinstance(task["data"], dict) else {})}
        # These replace any imported column of the same name, which was only a suggestion.
        for name in answers:
            own = [result.get("value") for result in _objects(work.get("result")) if result.get("from_name") == name]
            row[name] = [item for value in own for item in _chosen(value)]
        is_done = not (work.get("was_cancelled") or work.get("skipped"))
        annotations.append(Annotation(line, line, row, is_done, work.get("ground_truth") is True))
    return Export("Label Studio", annotations, answers, _LABEL_STUDIO_COLUMNS)


def _choice_columns(table: Table) -> list[str]:
    pattern = r"""^\s*\{\s*["']choices["']\s*:\s*\[\s*["'][^\]]*\]\s*\}\s*$"""
    return [name for position, name in enumerate(table.names or ()) if table.has_match(position, pattern)]


def _flat_label_studio(table: Table) -> Export:
    """JSON-MIN and CSV have a row for each annotation. One choice is plain text, and several are an object."""
    pattern = r"""^\s*\[\s*\{.*["'](labels|taxonomy|rating|number|choices)["']\s*:"""
    listed = [name for position, name in enumerate(table.names or ()) if table.has_match(position, pattern)]
    answers, annotations = [*_choice_columns(table), *listed], []
    for line, row in _rows(table):
        row |= {name: _chosen(_parsed(row[name])) for name in answers}
        is_cancelled = any(str(row.get(key)).lower() == "true" for key in ("was_cancelled", "cancelled", "skipped"))
        is_done = not is_cancelled and row.get("annotation_id", "unknown") not in (None, "")
        # Exports that were joined may share ids.
        item = (row["id"], str(row.get("text"))) if "annotator" in row and row.get("id") else line
        annotations.append(Annotation(line, item, row, is_done))
    return Export("Label Studio", annotations, answers, (*_LABEL_STUDIO_COLUMNS, "was_cancelled"))


def _prodigy(table: Table) -> Export | None:
    if not set(map(str, _sample(table, "answer"))) <= {"accept", "reject", "ignore"}:
        return None
    names, annotations, several = table.names or [], [], False
    answers = ["label"] if "accept" in names else [SPANS] if SPANS in names and "label" not in names else []
    for line, row in _rows(table):
        # A yes/no question is about one label, or one span.
        question = row.get("_task_hash") if row.get("_view_id") == "ner" else row.get("label")
        item = (row["_input_hash"], str(row.get("text")), str(question)) if row.get("_input_hash") else line
        if "accept" in row:
            # An option's id may be a bare number, and its text the name.
            options = {str(option.get("id")): option.get("text") for option in _objects(_parsed(row.get("options")))}
            ids = list(map(str, _chosen(_parsed(row.pop("accept")))))
            row["label"] = [str(options.get(id_) or id_) if id_.isdecimal() else id_ for id_ in ids]
            config = row.get("config")
            several |= isinstance(config, dict) and config.get("choice_style") == "multiple"
        elif answers:
            row[SPANS] = _chosen(_parsed(row[SPANS]))
        annotations.append(Annotation(line, item, row))
    if "ner" in _sample(table, "_view_id"):
        cause = "its rows judge one span each, so any other entity in a text is learned as no entity."
        table.notices.append(f"{table.origin}: {cause} Complete them with Prodigy's ner.silver-to-gold.")
    return Export("Prodigy", annotations, answers, _PRODIGY_COLUMNS, several)


def _doccano(table: Table) -> Export | None:
    names = table.names or []
    answers = [name for name in _DOCCANO_LABELS if name in names]
    if not answers or "id" not in names or "tokens" in names:
        return None
    comments = names.index("Comments") if "Comments" in names else None
    has_comments = comments is not None and (table.is_nested(comments) or table.has_match(comments, r"^\[\]$"))
    has_spans = any(holds_spans(cell) for name in answers for cell in _sample(table, name))
    is_early_layout = names[:2] == ["id", "data"] and names[-1] == "label" and table.holds_lists(len(names) - 1)
    if not (has_comments or has_spans or is_early_layout):
        return None
    annotations = []
    for line, row in _rows(table):
        for name in answers:
            # A CSV file joins classes with #, which may also end one, as in C#.
            cell = _parsed(row[name])
            row[name] = _chosen(re.split("#(?=[^#])", cell) if isinstance(cell, str) else cell)
        annotations.append(Annotation(line, (row["id"], str(row.get("text", row.get("data")))), row))
    return Export("doccano", annotations, answers, ("Comments", "relations"))
