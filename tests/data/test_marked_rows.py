"""Marks of a split or of a verdict, however they are spelled, and copies under folds."""

import json
from pathlib import Path

import numpy as np
import pytest

from hptune.data.label_names import read_names
from hptune.data.row_keys import split_named
from hptune.data.views import viewed
from tests import tiny


def with_column(name, values, count=90):
    rows = [row | {name: values[number % len(values)]} for number, row in enumerate(tiny.rows("classes", count))]
    return tiny.write_csv("data.csv", rows)


@pytest.mark.parametrize(
    ("cell", "split"),
    [
        *[
            ("train_sft", "train"),
            ("test2", "test"),
            ("PublicTest", "test"),
            ("holdout", "test"),
            ("DEV", "validation"),
        ],
        *[("testimony", ""), ("blood test", ""), ("train_test", ""), ("not_test", "")],
    ],
)
def test_names_of_splits(cell, split):
    assert split_named(cell) == split


@pytest.mark.parametrize(
    ("name", "values", "flag", "rows"),
    [
        ("split", ["", "", "", "", "test"], "split=", 72),
        ("is_train", ["True"] * 4 + ["False"], "is_train=True", 72),
        ("decision", ["Accept", *["Reject"] * 4], "decision=Accept", 18),
    ],
)
def test_init_asks_and_its_suggestion_works(name, values, flag, rows):
    file = with_column(name, values)
    assert f"--where {flag}" in tiny.invoke("init", file, status=2).stderr
    tiny.invoke("init", file, "--where", flag)
    assert sum(map(len, tiny.prepare("study.yaml")[1].splits.values())) == rows


def test_order_by_holds_out_the_latest_rows_although_an_id_repeats():
    rows = [row | {"day": n, "customer_id": n % 9} for n, row in enumerate(tiny.rows("classes", 90))]
    tiny.invoke("init", tiny.write_csv("data.csv", rows), "--order-by", "day")
    data = tiny.prepare("study.yaml")[1]
    assert data.order("train").max() < data.order("validation").min()


def test_formulas_are_no_copies_of_each_other():
    def rows(sign):
        return [{"text": f"what is {number} {sign} 2?", "label": str(number % 2)} for number in range(20)]

    files = {"train": tiny.write_csv("a.csv", rows("-") + rows("/")), "validation": tiny.write_csv("b.csv", rows("/"))}
    data = tiny.prepare({"task": "classification", "data": files})[1]
    assert data.splits["train"]["text"].to_pylist() == [row["text"] for row in rows("-")]


def test_no_fold_trains_on_a_copy_of_its_rows_and_no_row_is_lost():
    texts = [row["text"] for row in tiny.rows("classes", 120)]
    texts[::3] = [f"thanks {number % 7}" for number in range(40)]
    rows = [{"text": text, "label": "ab"[n % 2], "customer": n // 6} for n, text in enumerate(texts)]
    data = {"train": tiny.write_csv("data.csv", rows), "group_by": "customer"}
    file = tiny.save({"task": "classification", "data": data, "search": {"folds": 3}})
    data = tiny.prepare(file)[1]
    assert len(data.folds.of_rows) == 120
    assert any("leave the training of that fold" in str(notice) for notice in data.notices)
    for fold in range(3):
        splits = viewed(data, data.folds.view(fold)).splits
        assert set(splits["train"]["text"].to_pylist()).isdisjoint(splits["validation"]["text"].to_pylist())
    tiny.invoke("splits", file, "--to", "out")
    written = [
        json.loads(line)
        for name in ("train", "validation")
        for line in Path(f"out/{name}.jsonl").read_text().splitlines()
    ]
    assert np.array_equal([row["hptune_fold"] for row in written], data.folds.of_rows)


def test_a_span_that_was_turned_down_is_no_entity():
    spans = [
        {"start": 0, "end": 2, "label": "P", "answer": "accept"},
        {"start": 3, "end": 5, "label": "Q", "answer": "reject"},
    ]
    rows = [
        {"text": row["text"], "spans": spans, "answer": "accept", "_input_hash": n}
        for n, row in enumerate(tiny.rows("texts"))
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert {tag[2:] for tag in tiny.prepare({"task": "token_classification", "data": "data.jsonl"})[1].classes} == {
        "",
        "P",
    }


@pytest.mark.parametrize(
    ("lines", "names"),
    [(["0 red", "2 blue", "1 green"], ["red", "green", "blue"]), (["1 star", "2 stars"], ["1 star", "2 stars"])],
)
def test_label_names_after_their_numbers(lines, names):
    assert read_names(lines, Path()) == names
