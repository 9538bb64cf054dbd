"""Cells that hold lists are lists, and are digested as their JSON."""

import json
import pickle

import pyarrow as pa
import pytest

from hptune.data.column_types import written
from hptune.data.nested import parse_written_out
from hptune.data.shapes import Shape
from hptune.data.table import TEXT_LISTS
from tests.data.test_layouts import CHAT, TAGGED, jsonl, load, rows

WORDS = [["é", 'a "b"', "\\"], ["\n", "😀"], ["x"]]


@pytest.mark.parametrize(("role", "shape"), [("tokens", TAGGED[0]), ("label", Shape("", (), "label", "set"))])
def test_lists_are_written_as_json_writes_them(role, shape):
    table = pa.table({role: pa.array([["cut off"], *WORDS], TEXT_LISTS)}).slice(1)
    assert written(table, shape)[role].to_pylist() == [json.dumps(words, ensure_ascii=False) for words in WORDS]


def test_turns_keep_only_their_own_keys_in_another_process():
    ask = {"role": "user", "content": "Why?"}
    talks = [[ask, {"role": "assistant", "content": "So.", **more}] for more in ({}, {"reasoning_content": "Hm."})]
    data = pickle.loads(pickle.dumps(load(CHAT, jsonl({"messages": talk} for talk in talks))))
    assert data.splits["train"].take([1, 0]).to_pydict() == {"messages": talks[::-1]}
    assert data.sample_texts(5) == [["Why? So.", "Why? So."]]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('["a", "b"]', ["a", "b"]),
        ("['a, b' 'top 10 20']", ["a, b", "top 10 20"]),
        ("[1.e-05 -2.\n 3]", [1e-5, -2, 3]),
        ("('a', 'b')", ("a", "b")),
        ("{'a'}", {"a"}),
        ("[{'role': 'user'}]", [{"role": "user"}]),
        ("(1)", None),
        ("[sic]", None),
    ],
)
def test_a_list_that_a_program_wrote_out_is_read(cell, value):
    assert parse_written_out(cell) == value


def test_words_between_brackets_stay_words():
    file = jsonl([{"tokens": "( 1 , 2 )", "tags": "O B-N O B-N O"}])
    assert rows(load(TAGGED, file))[0][0] == ["(", "1", ",", "2", ")"]


def test_label_sets_that_differ_in_spelling_are_merged_and_sorted_again():
    file = jsonl({"text": "t", "label": labels} for labels in (["a", "b"], ["B", "a", "b"], ["b"]))
    assert [labels for _, labels in rows(load("classification", file))] == [["a", "b"], ["a", "b"], ["b"]]
