"""Finds columns of classes that look like something else: numbers, lists, placeholders or ids."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow.compute as pc

from hptune.core.errors import Problem, brief
from hptune.data.column_names import columns_flag
from hptune.data.nested import parse_written_out
from hptune.data.table import MAX_SHOWN, Table
from hptune.data.tags import are_entity_tags

_MANY_NUMBERS = 12
_PLACEHOLDER = re.compile(r"[-?_.]+|#?n/a|na|nan|<na>|null|nil|tbd|todo|unlabell?ed|missing|-100|-?999+")
_ID_LIKE_SHARE, _MIN_ROWS_TO_JUDGE = 0.6, 20


def check_classes(table: Table, position: int, declared: bool) -> list[Problem | str]:
    """Notices for classes that look like something else. Fractions raise, unless the column is `declared` a label."""
    cells = {cell.strip() for cell in pc.unique(table.text(position)).to_pylist()}
    name = table.name(position)
    numbers = all(re.fullmatch(r"[-+]?(\d++|\d*+[.,]\d++)([eE][-+]?\d++)?|", cell) for cell in cells)
    if numbers and not declared and len(cells) > _MANY_NUMBERS and any(re.search(r"[.,]\d*[1-9]", c) for c in cells):
        fix = "{} to predict the number, or {} if they are classes. For several labels in a cell, add {}."
        score_flag, label_flag = (columns_flag(table, {role: position}) for role in ("score", "label"))
        score_key, label_key = f"`score: {name}`", f"`label: {name}`"
        by_key = fix.format(f"Under data.columns, add {score_key}", label_key, "`label_separator` under `data`")
        by_flag = fix.format(f"Add {score_flag}", label_flag, "--label-separator")
        raise table.error(f"column {name} holds {len(cells)} different numbers, with fractions.", by_key, by_flag)
    if not table.verbatim and (objects := [cell for cell in cells if isinstance(parse_written_out(cell), dict)]):
        cause = f"column {name} holds objects, such as {brief(min(objects))}, which are no names of classes."
        raise table.error(cause, "Give each row its class, or a list of classes.")
    if (joined := _joined_labels(cells)) and _splits_cleanly(cells, joined[1]):
        cell, separator = joined
        return [Problem(table.origin, f"{brief(cell)} is read as one class.", *separator_fixes(separator))]
    return list(_odd_classes(table, position))


def separator_fixes(separator: str) -> tuple[str, str]:
    fix = f'If it is several labels, add `label_separator: "{separator}"` under `data`.'
    return fix, f"If it is several labels, add --label-separator '{separator}'."


def _joined_labels(cells: Collection[str]) -> tuple[str, str] | None:
    """A cell that seems to hold several labels, and their separator."""
    for separator in "|;,#":
        parts = Counter(part.strip() for cell in cells for part in set(cell.split(separator)))
        for cell in sorted(cells):
            pieces = [part.strip() for part in cell.split(separator)]
            if len(list(filter(None, pieces))) > 1 and any(parts[piece] > 1 for piece in filter(None, pieces)):
                return cell, separator
    # These are common inside one name too, so every part has to be a class by itself.
    for separator in "/+&: ":
        for cell in sorted(cells):
            if separator in cell and all(part.strip() and part.strip() in cells for part in cell.split(separator)):
                return cell, separator
    return None


def _splits_cleanly(cells: Collection[str], separator: str) -> bool:
    """Tries the separator: no class that it makes may hold half of a pair of brackets or quotes."""
    parts = {part for cell in cells for part in cell.split(separator)}
    pairs_match = all(part.count(left) == part.count(right) for part in parts for left, right in ("()", "[]", "{}"))
    return pairs_match and not any(part.count('"') % 2 for part in parts)


def id_list_example(table: Table, position: int) -> str | None:
    """A cell such as `2,4`, if the column could hold lists of label ids as well as numbers with a decimal comma."""
    cells = {cell.strip() for cell in pc.unique(table.text(position))[:10_000].to_pylist()} - {""}
    lists = sorted(cell for cell in cells if "," in cell)
    if not lists or not all(re.fullmatch(r"\d+(, ?\d+)*", cell) for cell in cells):
        return None
    ids = [[part.strip() for part in cell.split(",")] for cell in lists]
    if any(len(parts) > 2 for parts in ids):
        return lists[0]
    firsts, seconds = zip(*ids, strict=True)
    # A list repeats no id, and its ids share one range. Decimals may be half steps, or begin with a zero.
    if any(first == second or second[0] == "0" != second for first, second in ids) or set(seconds) <= {"0", "5"}:
        return None
    highest = max(map(float, [*firsts, *(cells - set(lists))]))
    return lists[0] if max(map(float, seconds)) <= 1.5 * highest else None


def _odd_classes(table: Table, position: int) -> Iterator[str]:
    column = pc.utf8_lower(pc.utf8_trim_whitespace(table.text(position)))
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(column).to_pylist() if entry["values"]}
    rows, name = sum(counts.values()), table.name(position)

    def first_place(label: str) -> str:
        return table.place(pc.index(column, label).as_py())

    if rows >= _MIN_ROWS_TO_JUDGE and len(counts) > _ID_LIKE_SHARE * rows:
        cause = f"column {name} has {len(counts):,} classes in {rows:,} rows, too few of each to learn them."
        yield f"{table.origin}: {cause} If it holds ids, numbers or free text, choose another label or task."
        return
    if "o" in counts and are_entity_tags({label.upper(): count for label, count in counts.items()}):
        fix = "For entities, put a blank line after each sentence, and use the token_classification task."
        yield f"{table.origin}: column {name} holds entity tags, but each row is classified by itself. {fix}"
    # Beside +, a minus is a sentiment.
    placeholders = [label for label in counts if _PLACEHOLDER.fullmatch(label) and "+" not in counts]
    if {"-1", "0", "1", "2"} <= counts.keys() and "-2" not in counts:
        placeholders.append("-1")
    for label in placeholders:
        cell = table.text(position)[pc.index(column, label).as_py()].as_py().strip()
        cause = f"{cell} is read as a class, in {counts[label]:,} of {rows:,} rows."
        yield f"{first_place(label)}: {cause} If it marks rows without a label, remove them."
    repeated = [count for count in counts.values() if count > 1]
    if repeated and np.median(repeated) >= 10:
        for label in [label for label, count in counts.items() if count == 1 and label not in placeholders][:MAX_SHOWN]:
            yield f"{first_place(label)}: no other row has the class {brief(label)}. Check the row."
