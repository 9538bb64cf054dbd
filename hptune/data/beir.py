"""A retrieval set in the BEIR layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.paths import local_path
from hptune.core.errors import Problem, raise_problems
from hptune.data.cells import is_blank, reject_long
from hptune.data.numbers import parse_scores
from hptune.data.readers import read_table
from hptune.data.table import LINE, TEXT, ReadOptions, Table

_QRELS = {"train": ("train",), "validation": ("dev", "validation"), "test": ("test",)}
_QRELS_COLUMNS = ("query-id", "corpus-id", "score")


def is_beir(location: str, folder: Path) -> bool:
    path = local_path(location, folder)
    return path is not None and os.path.isfile(path / "corpus.jsonl")  # noqa: PTH113 - pathlib raises for a long name


def read_beir(
    location: str, folder: Path, encoding: str | None
) -> tuple[dict[str, pa.Table], pa.Table, list[Problem | str]]:
    """The splits (a row for each relevant document of each query), the corpus in order of id, and notices."""
    root = str(local_path(location, folder) or location).rstrip("/")
    options = ReadOptions(lambda cell: _qrels_name(cell) in _QRELS_COLUMNS, encoding=encoding)
    notices: list[Problem | str] = []

    def read(name: str) -> Table:
        table = read_table(f"{root}/{name}", folder, options)
        raise_problems(table.problems())
        notices.extend(table.notices)
        return table

    documents, queries = read("corpus.jsonl"), read("queries.jsonl")
    filesystem, _ = fsspec.core.url_to_fs(root)
    texts = _column(documents, "text")
    if "title" in (documents.names or ()):
        texts = pc.binary_join_element_wise(_column(documents, "title"), texts, pa.scalar(" ", TEXT))
    corpus = pa.table({"id": _ids(documents), "text": pc.utf8_trim_whitespace(texts)})
    empty = is_blank(corpus["text"].combine_chunks())
    query_ids, query_texts = _ids(queries), _column(queries, "text")

    splits, lost = {}, 0
    for split, names in _QRELS.items():
        name = next((name for name in names if filesystem.exists(f"{root}/qrels/{name}.tsv")), None)
        if name is None:
            continue
        qrels = read(f"qrels/{name}.tsv")
        query, document, score = _judgements(qrels)
        query_rows = _look_up(qrels, query, query_ids, "queries.jsonl")
        document_rows = _look_up(qrels, document, corpus["id"], "corpus.jsonl")
        blank = np.intersect1d(query_rows, np.flatnonzero(is_blank(query_texts)))
        fix = "Fill it in, or remove its judgements."
        raise_problems(Problem(queries.place(row), "the query is blank.", fix) for row in blank)
        relevant = _relevant_once(qrels, query_rows * len(corpus) + document_rows, score > 0)
        lost += int((relevant & empty[document_rows]).sum())
        anchors, positives = query_texts.take(query_rows), corpus["text"].take(document_rows)
        rows = pa.table({"anchor": anchors, "positive": positives, "query_id": query, "document_id": document})
        rows = rows.append_column(LINE, pa.array(queries.lines[query_rows]))
        splits[split] = rows.filter(relevant & ~empty[document_rows])
    if count := empty.sum():
        notices.append(f"{documents.origin}: skipped {count} empty documents, and {lost} relevant judgements of them.")
    return splits, corpus.filter(~empty).sort_by("id"), notices


def _qrels_name(cell: str) -> str:
    return cell.strip().lower().replace("_", "-")


def _column(table: Table, name: str) -> pa.Array:
    if not table.names or name not in table.names:
        raise table.error(f"its rows have no `{name}`.", "In the BEIR layout each has `_id` and `text`.")
    column = table.text(table.names.index(name))
    reject_long(table, column, f"the {name}")
    raise_problems(table.problems())
    return column


def _ids(table: Table) -> pa.Array:
    ids = pc.utf8_trim_whitespace(_column(table, "_id"))
    repeats = np.flatnonzero(pc.index_in(ids, ids).to_numpy() != np.arange(len(ids)))
    fix = "Make each one unique."
    raise_problems(Problem(table.place(row), f"the _id {ids[row]} is used twice.", fix) for row in repeats)
    return ids


def _judgements(qrels: Table) -> tuple[pa.Array, pa.Array, np.ndarray]:
    names = [_qrels_name(name) for name in qrels.names or _QRELS_COLUMNS]
    if not set(_QRELS_COLUMNS) <= set(names) or len(names) != len(qrels.columns):
        raise qrels.error(f"expected the columns {', '.join(_QRELS_COLUMNS)}.", "Add them as a header.")
    query, document, score = (pc.utf8_trim_whitespace(qrels.text(names.index(name))) for name in _QRELS_COLUMNS)
    scores = parse_scores(qrels, score)
    raise_problems(qrels.problems())
    return query, document, scores


def _look_up(qrels: Table, wanted: pa.Array, ids: pa.Array, file: str) -> np.ndarray:
    rows = pc.fill_null(pc.index_in(wanted, ids), -1).to_numpy().astype(np.int64)
    missing, fix = np.flatnonzero(rows < 0), "Add it, or remove this line."
    raise_problems(Problem(qrels.place(row), f"no _id in {file} is {wanted[row]}.", fix) for row in missing)
    return rows


def _relevant_once(qrels: Table, pairs: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Marks each relevant pair once, however often it is listed."""
    _, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
    conflicts = np.flatnonzero(relevant != relevant[first][inverse])
    cause = "this pair is judged both relevant and not relevant."
    raise_problems(Problem(qrels.place(row), cause, "Keep one judgement.") for row in conflicts)
    return relevant & (first[inverse] == np.arange(len(pairs)))
