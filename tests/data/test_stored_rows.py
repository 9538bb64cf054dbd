"""A stored study is given its own rows again, whatever the rules would choose."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

from hptune.config.document import Document
from hptune.config.schema import DataSpec
from hptune.data.dataset import listed_dataset
from hptune.data.loading import load_dataset
from hptune.data.stored_rows import RowsByRule, StoredRows, StoredSplit
from hptune.tasks.registry import TASKS
from hptune.tasks.torch.spec import EXAMPLES
from tests import tiny

RECORD = TypeAdapter(StoredRows)
ROWS = {
    "classification": [{"text": f"text {n}", "label": "abc"[n % 3]} for n in range(400)],
    "embedding": [{"anchor": f"query {n % 83}", "positive": f"answer {n % 19}"} for n in range(400)],
}


def load(rows, stored=None, task="classification", **keys):
    spec = DataSpec(train=tiny.write_csv("rows.csv", rows), **keys)
    return load_dataset(spec, TASKS[task].shapes, Document({}, Path.cwd(), origin=""), stored)


def first_fifty(rows, *_):
    return np.arange(len(rows)) < 50


def change_the_rule(monkeypatch):
    monkeypatch.setattr("hptune.data.selection.hold_out", first_fifty)


@pytest.mark.parametrize("task", ROWS)
@pytest.mark.parametrize("max_rows", [{}, {"train": 60}, {"train": 60, "validation": 9}])
@pytest.mark.parametrize("now", [300, 400])
def test_stored_rows_outlast_a_new_rule_and_appended_rows(task, max_rows, now, monkeypatch):
    first = load(ROWS[task][:300], task=task, max_rows=max_rows)
    assert (first.also_relevant is not None) == (task == "embedding" and bool(max_rows))
    stored = RECORD.validate_json(RECORD.dump_json(first.stored_rows))
    change_the_rule(monkeypatch)
    again = load(ROWS[task][:now], stored, task, max_rows=max_rows)
    assert (again.splits, again.also_relevant, again.stored_rows) == (first.splits, first.also_relevant, stored)
    assert list(again.lines["validation"]) == list(first.lines["validation"])
    assert again.has_grown == (now > 300)


@pytest.mark.parametrize(
    ("part", "keys"),
    [(slice(1, 400), {}), (slice(299), {}), (slice(400), {"seed": 1}), (slice(400), {"max_rows": {"train": 99}})],
)
def test_other_rows_or_keys_are_split_by_the_rule(part, keys):
    rows = ROWS["classification"]
    changed = load(rows[part], load(rows[:300]).stored_rows, **keys)
    assert changed.splits == load(rows[part], **keys).splits and not changed.has_grown


@pytest.mark.parametrize("now", [300, 400])
def test_counts_digests_and_their_rule_are_enough_to_find_the_rows(now, monkeypatch):
    with monkeypatch.context() as earlier:
        change_the_rule(earlier)
        first = load(ROWS["classification"][:300])
    stored = RowsByRule({name: StoredSplit(**summary) for name, summary in first.summary.items()}, hold_out=first_fifty)
    again = load(ROWS["classification"][:now], stored)
    assert (again.splits, again.stored_rows, again.has_grown) == (first.splits, first.stored_rows, now > 300)


def test_a_stored_study_keeps_its_shape_when_its_file_gains_a_column():
    rows = ROWS["classification"]
    first, wider = load(rows), [{**row, "text_pair": "more"} for row in rows]
    assert load(wider, first.stored_rows).splits == first.splits
    assert "text_pair" in load(wider, replace(first.stored_rows, shapes=[])).columns
    assert "text_pair" in load(wider, first.stored_rows, columns={"text_pair": "text_pair"}).columns


def test_own_examples_keep_their_split_in_a_bit_or_less_for_each(monkeypatch):
    def listed(stored=None):
        examples, document = {"train": list(map(str, range(50_000)))}, Document({}, Path.cwd(), origin="")
        return listed_dataset(DataSpec(train="d.py:f"), EXAMPLES, examples, document, stored)

    first = listed()
    change_the_rule(monkeypatch)
    assert listed(first.stored_rows).splits == first.splits != listed().splits
    assert len(RECORD.dump_json(first.stored_rows)) < 50_000 / 8


def test_the_record_loads_without_the_data_libraries():
    code = "import sys, hptune.data.stored_rows; assert not {'numpy', 'pyarrow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
