"""What `init` makes of the columns that have no role, and the rows that `splits` then writes."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hptune.scaffold.draft import Draft
from hptune.scaffold.from_data import add_data
from tests import tiny
from tests.data.test_leaks import labelled, write


def inferred(rows, **given):
    add_data(write("rows.jsonl", rows), None, given, draft := Draft())
    return {key: value for key, value in draft.values["data"].items() if key not in ("train", "columns")}, draft


@pytest.mark.parametrize(
    ("name", "cell", "keys"),
    [
        ("customerId", lambda n: f"c{n // 3}", {"group_by": "customerId"}),
        ("id", int, {}),
        ("annotator_id", lambda n: n % 7, {}),
        ("part", lambda n: ["train", "val", "test"][n % 3], {"split_by": "part"}),
        ("environment", lambda n: ["prod", "dev", "test"][n % 3], {}),
        ("answer", lambda n: ["accept", "reject", "ignore"][n % 3], {"where": {"answer": "accept"}}),
        ("review_status", lambda n: ["Approved", "Rejected"][n % 3 == 0], {"where": {"review_status": "Approved"}}),
        ("label_text", lambda n: ["good", "bad"][n % 2], {}),
    ],
)
def test_init_writes_the_key_that_a_column_plainly_calls_for(name, cell, keys):
    assert inferred(labelled(60, **{name: cell}))[0] == keys


def test_a_split_column_is_not_taken_for_the_label():
    rows = [{"review": f"the text {n}", "topic": "ab"[n % 2], "set": ["train", "test"][n % 5 == 0]} for n in range(60)]
    assert inferred(rows)[1].values["data"]["columns"] == {"text": "review", "label": "topic"}


def test_the_id_of_a_label_is_no_group():
    assert inferred([{"text": f"text {n}", "label": f"c{n % 6}", "class_id": n % 6} for n in range(60)])[0] == {}


def test_ids_that_the_users_own_splits_cut_across_are_no_group():
    rows = labelled(90, user_id=lambda n: n % 9)
    assert inferred(rows[:70], test=write("later.jsonl", rows[70:]))[0] == {"test": "later.jsonl"}


def test_init_points_at_a_date_column():
    assert "add --order-by sent." in inferred(labelled(28, sent=lambda n: f"2025-02-{n + 1:02}"))[1].said[-1]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("is_correct", True, False), ("quality", "good", "bad"), ("deleted", "no", "yes")]
)
def test_init_asks_about_a_column_of_good_and_bad_and_its_first_answer_works(tiny_model, name, good, bad):
    rows = labelled(60, n=int, **{name: lambda n: good if n % 3 else bad})
    command = ["init", write("rows.jsonl", rows), "--model", tiny_model]
    asked = tiny.invoke(*command, status=2).stderr
    tiny.invoke(*command, *shlex.split(re.search(r"add (--where \S+)", asked)[1]))
    tiny.invoke("splits", "study.yaml", "--to", "out")
    written = [json.loads(line) for file in Path("out").iterdir() for line in file.read_text().splitlines()]
    assert sorted(written, key=lambda row: row["n"]) == [row for row in rows if row["n"] % 3]


@pytest.mark.usefixtures("child_in_process", "warm_child")
def test_splits_writes_a_stored_studys_own_rows(tiny_model):
    rows = labelled(60, user=lambda n: n // 3)
    study = tiny.study(tiny_model, "classes", {"epochs": 1}, task="classification", search={"trials": 1})
    tiny.save(study | {"data": {"train": write("rows.jsonl", rows[:45]), "group_by": "user"}})
    tiny.invoke("splits", "study.yaml", "--to", "before")
    tiny.invoke("run", "study.yaml")
    assert "data.group_by was user" in tiny.invoke("run", "study.yaml", "--set", "data.group_by=null", status=2).stderr
    write("rows.jsonl", rows)
    tiny.invoke("splits", "study", "--to", "after")
    for name in ("train.jsonl", "validation.jsonl"):
        assert Path("after", name).read_text() == Path("before", name).read_text()
    assert "not an empty folder" in tiny.invoke("splits", "study", "--to", "after", status=2).stderr
    write("rows.jsonl", rows[1:])
    assert "has changed" in tiny.invoke("splits", "study", "--to", "other", status=2).stderr
