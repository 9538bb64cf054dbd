"""`data.label_names`: gives numbered labels and tags their names, which everything later then uses."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hptune.config.document import Document
from hptune.config.schema import DataSpec
from hptune.core.errors import InputError, brief
from hptune.data.dataset import Dataset, key_error
from hptune.data.label_checks import separator_fixes
from hptune.data.labels import class_counts, rename_classes
from hptune.data.nested import parse_written_out
from hptune.data.readers import read_lines
from hptune.data.table import TEXT_LISTS, Table

_NUMBER = re.compile(r"\s*(\d{1,9})(\.0)?\s*")
_NUMBERED_LINE = re.compile(r"(\d{1,9})\s*[\t:,;=]\s*(.+)")


def read_names(source: str | Sequence[str], folder: Path, encoding: str | None = None) -> list[str]:
    """A file has a name on each line, perhaps after its number, or else a JSON list."""
    place, names = "data.label_names", source
    if isinstance(source, str):
        place, names = read_lines(source, folder, encoding)
        if isinstance(listed := parse_written_out("\n".join(names)), list):
            names = listed
    names = [str(name).strip() for name in names]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED_LINE.fullmatch, names) if match}
    if sorted(numbered) in (list(range(len(names))), list(range(1, len(names) + 1))):
        names = [numbered[number] for number in sorted(numbered)]
    spaced = {number: name.strip() for number, _, name in (line.partition(" ") for line in names)}
    # In `0 stars`, `1 star` and `2 stars`, the numbers are part of the names, which would repeat without them.
    if spaced.keys() == set(map(str, range(len(names)))) and len(set(spaced.values()) - {""}) == len(names):
        names = [spaced[str(number)] for number in range(len(names))]
    if "" in names:
        raise InputError(f"name {names.index('') + 1} is blank.", "Give every number a name.", place=place)
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{brief(name)} names {count} labels.", "Give each a name of its own.", place=place)
    return names


def names_by_label(labels: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Leaves out the labels that have no name. Numbers count from 0, unless they clearly run from 1."""
    labels = set(labels)
    numbers = {label: int(match[1]) for label in labels if (match := _NUMBER.fullmatch(label))}
    first = 1 if 0 not in numbers.values() and len(names) in numbers.values() else 0
    by_number = {label: names[number - first] for label, number in numbers.items() if number - first < len(names)}
    return {label: label for label in labels.intersection(names)} | by_number


def name_tags(table: Table, positions: Mapping[str, int], spec: DataSpec, folder: Path) -> None:
    """Comes before the tags are parsed, because entities are told from their names."""
    if not spec.label_names or (position := positions.get("tags")) is None or position in table.class_names:
        return
    names = read_names(spec.label_names, folder, spec.encoding)
    known = {name: name for name in names} | {str(number): name for number, name in enumerate(names)}

    def named(cell: Any) -> list[str]:
        tags = cell if isinstance(cell, list) else parse_written_out(cell or "") or (cell or "").split()
        if unknown := [tag for tag in map(str, tags) if tag not in known]:
            raise InputError(*_unnamed("tag", unknown[0], names))
        return [known[str(tag)] for tag in tags]

    table.columns[position] = table.map_rows(named, position, into=TEXT_LISTS)


def name_classes(data: Dataset, spec: DataSpec, document: Document) -> None:
    """Takes all splits together, since one may lack the first number or the last."""
    if not spec.label_names or data.shapes["train"].target == "tags":
        return
    if not (splits := {name: rows for name, rows in data.splits.items() if data.shapes[name].classed}):
        raise key_error(document, "label_names", "the data has no classes to name.", "Remove it.")
    names = read_names(spec.label_names, document.folder, spec.encoding)
    labels = {split: class_counts(rows, data.shapes[split]) for split, rows in splits.items()}
    named = names_by_label((label for counts in labels.values() for label in counts), names)
    for split, rows in splits.items():
        if unknown := labels[split].keys() - named.keys():
            raise InputError(*_unnamed("label", min(unknown), names), place=data.origins[split])
        data.splits[split] = rename_classes(rows, named)
    used = set(named.values())
    if unused := [name for name in names if name not in used]:
        label = min(named, default="")
        cause = f"No row has {len(unused):,} of the {len(names):,} label_names, such as {brief(unused[0])}."
        data.notices.append(f"{cause} Check that label {label} is {brief(named.get(label))}.")


def _unnamed(what: str, label: str, names: Sequence[str]) -> tuple[str, str]:
    cause = f"the {what} {brief(label)} has no name: data.label_names has {len(names)}, for 0 to {len(names) - 1}."
    if joined := re.fullmatch(r"\d+([,;| ])[\d,;| ]*\d", label):
        return cause, separator_fixes(joined[1])[0]
    return cause, f"List a name for every number, or fix the {what}."
