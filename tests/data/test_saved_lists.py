"""Lists as pandas saves them, rows without labels, files of named splits, and headers of plain words."""

import json

import numpy as np
import pytest

from hptune.data.model_inputs import ModelInputs
from hptune.data.nested import parse_written_out
from hptune.data.new_rows import read_new_table
from tests import tiny
from tests.data.test_annotations import SEVERAL, TEXTS, as_json
from tests.data.test_layouts import jsonl, load, notices, refusal, rows, text_file
from tests.scaffold.test_init import init, read

TURNS = [{"role": "user", "content": "it's 'a' 'b'"}, {"role": "assistant", "content": "array(1) ok"}]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (np.array(TURNS), TURNS),
        (np.array(TEXTS), TEXTS),
        (list(np.array(["a", "b"])), ["a", "b"]),
        (list(np.array([1, -2])), [1, -2]),
        (np.array([0.5, -1e-9]), [0.5, -1e-9]),
        (np.array([True, False]), [True, False]),
        ([{"ids": np.array(["a"], object)}], [{"ids": ["a"]}]),
        ("[1 - 2]", None),
        ("[print('a')]", None),
    ],
)
def test_what_numpy_prints_is_read_back(written, expected):
    assert parse_written_out(str(written)) == expected


@pytest.mark.parametrize("form", [list, np.array, json.dumps])
@pytest.mark.parametrize("names", [("query", "pos", "neg"), ("query", "positives", "hard_negatives")])
def test_documents_written_out_are_those_of_real_lists(form, names):
    cells = [(text, [f"it's so, {n}"], [f"not this {n}", f"nor that {n}"]) for n, text in enumerate(TEXTS)]
    init(jsonl(dict(zip(names, row, strict=True)) for row in cells), "--to", "real.yaml")
    said = init(tiny.write_csv("a.csv", [dict(zip(names, (q, form(p), form(n)), strict=True)) for q, p, n in cells]))
    assert tiny.prepare("study.yaml")[1].summary == tiny.prepare("real.yaml")[1].summary
    assert "written out" not in said


def test_a_list_that_numpy_shortened_is_a_bad_row():
    cells = [["a", "b"], ["c"], np.array(["d"] * 2000)]
    file = tiny.write_csv("a.csv", [{"query": f"q{n}", "pos": cell} for n, cell in enumerate(cells)])
    assert "a.csv:4: a list of documents is cut short" in refusal("embedding", file)


@pytest.mark.parametrize("write", [as_json, lambda records: tiny.write_csv("a.csv", records)])
def test_a_row_without_its_labels_has_none(write):
    init(write([*({"text": text, "intents": SEVERAL[n]} for n, text in enumerate(TEXTS)), {"text": "thanks a lot"}]))
    data = tiny.prepare("study.yaml")[1]
    assert ("thanks a lot", []) in rows(data) + rows(data, "validation")
    assert data.classes == ("billing", "defect", "shipping")
    assert "1 of 41 rows have nothing under intents" in notices(data)


def test_missing_flags_are_not_all_zeros():
    file = jsonl([{"text": "a", "labels": [0, 1]}, {"text": "b", "labels": [1, 0]}, {"text": "c"}])
    assert "data.jsonl:3: the label is blank" in refusal("classification", file)


@pytest.mark.parametrize(
    "form",
    [
        lambda texts: [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(texts)],
        lambda texts: [[text, "ab"[n % 2]] for n, text in enumerate(texts)],
        lambda texts: {"text": texts, "label": ["ab"[n % 2] for n in range(len(texts))]},
    ],
)
def test_one_json_file_gives_each_named_split(form):
    parts = {"test": TEXTS[:4], "train": TEXTS[4:30], "val": TEXTS[30:]}
    init(file := as_json({"version": 2, **{name: form(texts) for name, texts in parts.items()}}))
    found = {name: table["text"].to_pylist() for name, table in tiny.prepare("study.yaml")[1].splits.items()}
    assert found == {"train": parts["train"], "validation": parts["val"], "test": parts["test"]}
    assert len(read_new_table(file, ModelInputs("classification", "", ["text"]), {}, {}).lines) == 40


def test_a_split_that_the_file_lacks_is_not_taken_from_another():
    part = [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}]
    assert "it has no validation split" in refusal("classification", as_json({"train": part, "test": part}))


@pytest.mark.parametrize("header", ["what the customer wrote,stars", "review body,number of stars they gave"])
def test_plain_words_above_prose_and_numbers_are_a_header(header):
    init(text_file("\n".join([header, *(f"{text},{n % 5}" for n, text in enumerate(TEXTS))]), "a.csv"))
    assert list(read()[1].values()) == header.split(",")


def test_a_first_row_whose_number_is_missing_is_not_taken_for_a_header():
    file = text_file("\n".join(["nobody has rated this one,N/A", *(f"{t},{n % 5}" for n, t in enumerate(TEXTS))]))
    assert "cannot tell whether" in refusal("classification", file, columns={"text": 0, "label": 1})


@pytest.mark.parametrize("figure", ["{}/5", "{} EUR", "{}0%"])
def test_a_long_header_above_figures_is_no_row(figure):
    lines = [f"{text},{figure.format(n % 5)}" for n, text in enumerate(TEXTS[:12])]
    file = text_file("\n".join(["what the customer wrote to us,what they gave us", *lines]), "a.csv")
    assert [text for text, _ in rows(load("classification", file, columns={"text": 0, "label": 1}))] == TEXTS[:12]
