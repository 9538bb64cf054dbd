"""Labels, templates and running text."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hptune.core.errors import InputError
from hptune.data.prose import read_prose
from tests import tiny

SETS = [["red"], ["red", "big one"], [], ["big one"]] * 5
TEXTS = [f"text {n}" for n in range(len(SETS))]


def read(task, train, **keys):
    return tiny.prepare({"task": task, "data": {"train": train, **keys}})[1]


def as_csv(cells):
    return tiny.write_csv("rows.csv", [{"text": text, "labels": cell} for text, cell in zip(TEXTS, cells, strict=True)])


def as_jsonl(cells):
    lines = [json.dumps({"text": text, "labels": cell}) for text, cell in zip(TEXTS, cells, strict=True)]
    Path("rows.jsonl").write_text("\n".join(lines))
    return "rows.jsonl"


def test_label_sets_are_the_same_however_they_are_saved():
    pyarrow.parquet.write_table(pa.table({"text": TEXTS, "labels": SETS}), "rows.parquet")
    first = read("classification", "rows.parquet")
    assert (first.shapes["train"].name, first.classes) == ("texts with several labels", ("big one", "red"))
    assert read("classification", as_jsonl(SETS)).summary == first.summary
    for write in (
        json.dumps,
        repr,
        *(lambda labels, gone=gone: repr(labels).replace(gone, "") for gone in ",'"),
        lambda labels: repr(tuple(labels)),
    ):
        assert read("classification", as_csv(map(write, SETS))).summary == first.summary
    separated = as_csv(" | ".join(reversed(labels)) for labels in SETS)
    assert read("classification", separated, label_separator="|").summary == first.summary


def test_rows_of_flags_are_labels_by_position():
    data = read("classification", path := as_jsonl([[1, 0, 0], [0, 1, 1]] * 10), validation=path)
    assert data.splits["train"]["label"].to_pylist()[:2] == [["0"], ["1", "2"]]


def test_classes_that_look_like_something_else_are_pointed_out():
    assert 'label_separator: "|"' in read("classification", as_csv(["a", "a|b"] * 10)).notices[0].fix
    assert 'label_separator: ","' in read("classification", as_csv(["1,2", "2,3"] * 10)).notices[0].fix
    assert read("classification", as_csv(["1", "0", "1", "0", "1.0"] * 4)).classes == ("0", "1")
    with pytest.raises(InputError, match="the labels are probabilities"):
        read("classification", as_jsonl([[0.9, 0.1], [0.2, 0.8]] * 10))
    with pytest.raises(InputError, match="add `score: labels`"):
        read("classification", as_csv(n / 4 for n in range(20)))
    with pytest.raises(InputError, match=r"rows\.csv:3: the label is not a list"):
        read("classification", as_csv(['["a"]', "b"] * 10))
    with pytest.raises(InputError, match="no training row has any of its classes"):
        read("classification", as_jsonl("ab" * 10), validation=as_csv("01" * 10))


def test_splits_and_samples_keep_each_class_its_share():
    labels = ["common"] * 300 + ["some"] * 100 + ["rare"] * 2
    path = tiny.write_csv("rows.csv", [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)])
    splits = read("classification", path, max_rows={"train": 41}).splits
    assert Counter(splits["validation"]["label"].to_pylist()) == {"common": 100, "some": 33, "rare": 1}
    assert Counter(splits["train"]["label"].to_pylist()) == {"common": 30, "some": 10, "rare": 1}


def test_a_template_makes_the_source_from_any_columns():
    path = tiny.write_csv(
        "rows.csv", [{"First Part": f"{{a{n}}}", "b": "" if n else "007", "output": "x"} for n in range(9)]
    )
    data = read("seq2seq", path, validation=path, template="{{say}} {first_part}\n{1}!")
    assert data.splits["train"].slice(0, 2).to_pydict() == {
        "source": ["{say} {a0}\n007!", "{say} {a1}\n!"],
        "target": ["x", "x"],
    }
    with pytest.raises(InputError, match=r"no column is named frist_part \(data.template\). Did you mean First Part"):
        read("seq2seq", path, template="{frist_part}")
    with pytest.raises(InputError, match=r"rows\.csv:3: every column that the template names is blank"):
        read("seq2seq", path, template="say {b}")


@given(st.text(" \nab,\t", min_size=1, max_size=400).filter(str.strip))
def test_passages_join_to_the_whole_text_and_none_is_blank(text):
    passages = read_prose(text, "book.txt").text(0).to_pylist()
    assert "".join(passages) == text
    assert all(map(str.strip, passages))


def test_a_table_of_one_column_keeps_its_commas_and_line_ends():
    texts = [f'one; two, "three"\nfour | {n}' if n % 2 else f"a;b {n}" for n in range(12)]
    path = tiny.write_csv("rows.csv", [{"text": text} for text in texts])
    assert read("causal_lm", path, validation=path).splits["train"]["text"].to_pylist() == texts


def test_shakespeare_is_read_whole(real_data):
    path = real_data / "shakespeare/input.txt"
    data = read("causal_lm", str(path), validation=str(path))
    assert "".join(data.splits["train"]["text"].to_pylist()) == path.read_text()


def test_rows_that_two_splits_share_are_counted():
    rows = tiny.rows("classes", 30)
    data = read("classification", tiny.write_csv("a.csv", rows[:20]), validation=tiny.write_csv("b.csv", rows[17:]))
    assert data.notices == [
        "3 of the 13 validation rows had a copy in the train split, so 3 training rows are left out."
    ]
