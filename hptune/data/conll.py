"""CoNLL files: a line for each word, with a blank line after each sentence."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator

from hptune.core.errors import InputError, Problem
from hptune.data.decoding import iter_lines
from hptune.data.grid import Row
from hptune.data.table import ReadOptions, Table
from hptune.data.tags import OUTSIDE, are_entity_tags, is_entity_tag, marks_entities, outside_tag

_SAMPLE_LINES = 20_000
_CONLLU_WIDTH, _CONLLU_TAG = 10, 3


def is_conll(text: str, needs_tags: bool) -> bool:
    """Whether the file begins with sentences that have entity tags, or is in the CoNLL-U format."""
    sentences = list(_sentences(text, False, _SAMPLE_LINES))
    columns = _columns(sentences)
    if not needs_tags and columns and 1 < len(sentences) < len(columns[0]) / 2:
        return True
    is_conllu = len(columns) == _CONLLU_WIDTH and _counts_words(columns[0])
    return len(sentences) > 1 and len(columns) > 1 and (is_conllu or bool(_entity_columns(columns)))


def read_conll(text: str, origin: str, options: ReadOptions) -> Table:
    """A row for each sentence, with a list for each of the file's columns. Two are named `tokens` and `tags`."""
    sample = list(_sentences(text, options.verbatim, _SAMPLE_LINES))
    columns = _columns(sample)
    if len(columns) < (1 if options.keeps_rows else 2) or len(sample) < 2:
        fix = "Put each word and its tag on a line, with a blank line after each sentence."
        raise InputError("it holds neither CoNLL columns nor `tokens` and `tags` lists.", fix, place=origin)
    entity_columns, is_numbered = _entity_columns(columns), _counts_words(columns[0])
    is_conllu = is_numbered and len(columns) == _CONLLU_WIDTH
    tags = entity_columns[0] if entity_columns else _CONLLU_TAG if is_conllu else len(columns) - 1
    tokens = next((position for position in range(is_numbered, len(columns)) if position != tags), 0)

    def is_word(cells: list[str]) -> bool:
        return len(cells) == len(columns) and (not entity_columns or is_entity_tag(cells[tags]))

    def records() -> Iterator[tuple[int, list[list[str]] | Problem]]:
        for index, sentence in enumerate(_sentences(text, options.verbatim)):
            if index == 0 and sum(map(options.is_column_name, sentence[0][1])) and not is_word(sentence[0][1]):
                del sentence[0]
            # A word may be a hashtag, so only what cannot be a word is a comment.
            rows = list(itertools.dropwhile(lambda row: row[1][0][:1] == "#" and not is_word(row[1]), sentence))
            if is_conllu:
                # Lines such as 1-2 or 8.1 repeat or add to the words.
                rows = [row for row in rows if not re.fullmatch(r"\d+[-.]\d+", row[1][0])]
            if ragged := next((row for row in rows if len(row[1]) != len(columns)), None):
                cause = f"the line has {len(ragged[1])} columns, not {len(columns)}."
                yield ragged[0], Problem("", cause, "Give each word one line with all its columns.")
            elif rows:
                yield rows[0][0], [list(column) for column in zip(*(cells for _, cells in rows), strict=True)]

    table = Table.from_records(records(), origin, has_lines=True)
    names = {tags: "tags", tokens: "tokens"}
    table.names = [names.get(position, f"column {position}") for position in range(len(table.columns))]
    if len(entity_columns) > 1 and not options.has_columns:
        cause = f"columns {' and '.join(map(str, sorted(entity_columns)))} hold tags, and {tags} is read."
        fixes = "For another, add `columns: {tags: N}` under `data`.", "For another, add --columns tags=N."
        table.notices.append(Problem(origin, cause, *fixes))
    return table


def _sentences(text: str, verbatim: bool, limit: int | None = None) -> Iterator[list[Row]]:
    """The lines of each sentence, without document markers."""
    first = [line.strip() for line in itertools.islice(iter_lines(text), 1000) if line.strip()]
    uses_tabs = sum("\t" in line for line in first) > len(first) / 2
    is_quoted = not verbatim and all(line[0] == line[-1] == '"' for line in first)
    sentence: list[Row] = []
    for number, line in enumerate(itertools.islice(iter_lines(text), limit), 1):
        if line.strip() and not line.startswith("-DOCSTART-"):
            # Only plain spaces separate, since a word may be a no-break space.
            cells = line.rstrip(" \t\n").split("\t") if uses_tabs else re.split(r"[ \t]+", line.strip(" \t\n"))
            cells = [cell.strip(" ") for cell in cells]
            sentence.append((number, list(map(_unquoted, cells)) if is_quoted else cells))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _unquoted(cell: str) -> str:
    """pandas doubles a quote inside a cell, and R puts a backslash before it."""
    return re.sub(r'["\\]"', '"', cell.removeprefix('"').removesuffix('"'))


def _columns(sentences: list[list[Row]]) -> list[tuple[str, ...]]:
    """Of the lines that have the usual number of cells."""
    lines = [cells for sentence in sentences for _, cells in sentence if not cells[0].startswith("#")]
    width = statistics.mode(map(len, lines)) if lines else 0
    usual = [cells for cells in lines if len(cells) == width]
    return list(zip(*usual, strict=True)) if len(usual) > 0.8 * len(lines) else []


def _counts_words(column: tuple[str, ...]) -> bool:
    return sum(bool(re.fullmatch(r"\d+([-.]\d+)?", cell)) for cell in column) > 0.8 * len(column)


def _entity_columns(columns: list[tuple[str, ...]]) -> list[int]:
    """The positions of the columns of IOB tags. Named entities come before phrases, and outer ones before nested."""
    counts = {position: Counter(column) for position, column in enumerate(columns)}
    found = [position for position in counts if are_entity_tags(counts[position]) and len(counts[position]) > 1]
    # A column of features is often blank, written as a dash, but for a few letters.
    found = [n for n in found if outside_tag(counts[n]) == OUTSIDE] or [n for n in found if marks_entities(columns[n])]
    return sorted(found, key=lambda n: (bool(counts[n].keys() & {"B-NP", "I-NP"}), counts[n][outside_tag(counts[n])]))
