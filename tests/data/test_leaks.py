"""No row that is scored has a copy, or a row of its group, in training."""

import json
import random
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import pytest

from hptune import InputError
from hptune.config.document import Document
from hptune.config.schema import DataSpec
from hptune.data.loading import load_dataset
from hptune.tasks.registry import TASKS

SPELLINGS = [str, str.upper, lambda text: f" {text.replace(' ', '  ')}!!", lambda text: f"«{text.replace(' ', '-')}»"]


def write(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def load(rows, task="classification", stored=None, **keys):
    keys |= {split: write(f"{split}.jsonl", keys[split]) for split in ("validation", "test") if split in keys}
    spec = DataSpec(train=write("train.jsonl", rows), **keys)
    return load_dataset(spec, TASKS[task].shapes, Document({}, Path.cwd(), origin=""), stored)


def sides(data, rows, key):
    """The values of a column in the training rows, and in the validation rows."""
    return ({rows[line - 1][key] for line in data.lines[split]} for split in ("train", "validation"))


def sizes(data):
    return {split: len(rows) for split, rows in data.splits.items()}


def labelled(count, **columns):
    return [
        {"text": f"text {n}", "label": "ab"[n % 2], **{name: cell(n) for name, cell in columns.items()}}
        for n in range(count)
    ]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("classification", lambda a, b, n: {"text": a, "label": "ab"[n % 2]}),
        ("classification", lambda a, b, n: {"text": a, "text_pair": b, "label": "ab"[n % 2]}),
        ("embedding", lambda a, b, n: {"anchor": a, "positive": b}),
        ("seq2seq", lambda a, b, n: {"source": a, "target": b}),
        ("token_classification", lambda a, b, n: {"tokens": a.split(), "tags": ["B-X"] + ["O"] * a.strip().count(" ")}),
    ],
)
def test_copies_stay_on_one_side(task, row):
    rows = []
    for n in range(60):
        for number, spell in enumerate(SPELLINGS):
            texts = [" ".join(spell(f"{word} {n} here").split()) for word in ("Straße", "answer")]
            is_reversed = number % 2 and row("a", "b", 0).keys() & {"text_pair", "positive", "target"}
            rows.append(row(*texts[:: -1 if is_reversed else 1], n + number) | {"n": n})
    data = load(rows, task)
    trained, held = sides(data, rows, "n")
    assert held and trained.isdisjoint(held) and sum(sizes(data).values()) == len(rows)


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello!", "I need help", "Sure.")])
def test_conversations_that_begin_alike_stay_on_one_side(opening):
    turns = [[*opening, f"Price of {n}?", "Nine.", "Shelf?", f"Shelf {n}.", "Stock?", "None."] for n in range(60)]
    rows = [
        {"messages": chat(*texts[: len(texts) - cut]), "n": n} for n, texts in enumerate(turns) for cut in (4, 2, 0)
    ]
    trained, held = sides(load(rows, "causal_lm"), rows, "n")
    assert (len(trained), len(held), len(trained | held)) == (40, 20, 60)


@pytest.mark.parametrize(("count", "held"), [(90, 30), (500, 200), (1999, 200), (3000, 300)])
def test_a_small_file_holds_out_enough_to_rank_by(count, held):
    rows = [{"text": f"text {n}", "label": "aaabbcd"[n % 7]} for n in range(count)]
    counts = Counter(load(rows).splits["validation"]["label"].to_pylist())
    assert counts.total() == held and abs(counts["a"] - held * sum(row["label"] == "a" for row in rows) / count) <= 1


def test_retrieval_holds_out_enough_queries():
    assert (
        load([{"anchor": f"q{n % 600}", "positive": f"d{n}"} for n in range(1500)], "embedding").examples("validation")
        == 200
    )


def test_groups_stay_whole_and_a_text_that_all_share_leaves_training():
    rows = labelled(120, user=lambda n: n // 4) + [{"text": "Thanks", "label": "a", "user": n} for n in range(30)]
    data = load(rows, group_by="user")
    trained, held = sides(data, rows, "user")
    assert (len(trained), len(held), len(trained | held)) == (20, 10, 30)
    assert "Thanks" not in data.splits["train"]["text"].to_pylist()
    assert set(data.groups("train")).isdisjoint(data.groups("validation")) and len(set(data.groups("train"))) == 20


def test_rows_without_a_group_are_not_one_group():
    assert sizes(load(labelled(90, user=lambda n: None), group_by="user")) == {"train": 60, "validation": 30}


def test_one_group_is_refused():
    with pytest.raises(InputError, match=r"data\.group_by keeps all together"):
        load(labelled(20, user=lambda n: "x"), group_by="user")


@pytest.mark.parametrize(
    "pattern", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y 3:05 PM", "%b %d, %Y", "%Y%m%d", "%Y-%m-%dT01:00Z"]
)
def test_the_latest_rows_are_held_out(pattern):
    rows = labelled(90, n=int, day=lambda n: (date(2024, 11, 20) + timedelta(n)).strftime(pattern))
    random.Random(0).shuffle(rows)
    data = load(rows, order_by="day")
    assert list(sides(data, rows, "n")) == [set(range(60)), set(range(60, 90))]
    assert data.order("train").max() < data.order("validation").min()


def test_an_earlier_copy_of_a_latest_row_leaves_training():
    rows = labelled(90, n=int)
    rows[0]["text"] = "TEXT 89."
    assert list(sides(load(rows, order_by="n"), rows, "n")) == [set(range(1, 60)), set(range(60, 90))]


@pytest.mark.parametrize(
    ("day", "error"),
    [
        (lambda n: f"{n % 3 + 1}/{n // 3 + 1}/2025", "the day or the month first"),
        (lambda n: "soon", "neither dates nor numbers"),
        (lambda n: "" if n == 4 else n, r"train\.jsonl:5: column day"),
    ],
)
def test_rows_are_not_ordered_by_a_guess(day, error):
    with pytest.raises(InputError, match=error):
        load(labelled(30, day=day), order_by="day")


def test_a_column_names_the_splits_and_its_test_rows_are_never_trained_on():
    rows = labelled(60, part=lambda n: ["train", "Train", "DEV", "test", "train"][n % 5])
    data = load(rows, split_by="part")
    assert sizes(data) == {"train": 36, "validation": 12, "test": 12} and not data.is_held_out
    assert list(sides(data, rows, "part")) == [{"train", "Train"}, {"DEV"}]
    with pytest.raises(InputError, match=r"marks 12 rows as test rows.*`split_by: part`"):
        load(rows)
    with pytest.raises(InputError, match=r"train\.jsonl:61: column part"):
        load([*rows, {"text": "more", "label": "a", "part": "other"}], split_by="part")


def test_rows_that_overlap_a_given_split_leave_training():
    rows = labelled(100)
    shouted = [row | {"text": row["text"].upper()} for row in rows]
    data = load(rows[:80] + rows[70:72], validation=shouted[70:90], test=shouted[:4] + shouted[90:])
    assert data.splits["train"].to_pylist() == rows[4:70] and not data.overlaps
    assert (
        data.notices[0]
        == "10 of the 20 validation rows had a copy in the train split, so 12 training rows are left out."
    )
    assert sizes(load(rows[:94], test=shouted[90:])) == {"train": 60, "validation": 30, "test": 10}


def test_a_stored_study_keeps_rows_that_a_new_one_would_lose_or_refuse(monkeypatch):
    rows = labelled(60, split=lambda n: ["train", "test"][n % 3 == 0])
    with monkeypatch.context() as earlier:
        earlier.setattr("hptune.data.loading.ignored_marks", lambda *_: ())
        earlier.setattr("hptune.data.selection._without", lambda rows, *_: rows)
        stored = load(rows[:50], validation=rows[40:]).stored_rows
    data = load(rows[:50], stored=stored, validation=rows[40:])
    assert data.stored_rows == stored and "10 of the 20 validation rows are also in the train" in data.overlaps[0]


def test_where_leaves_rows_out_before_they_are_checked():
    rows = labelled(60, ok=lambda n: ["yes", "TRUE", "no"][n % 3], lang=lambda n: ["en", "de", "fr", "de", "en"][n % 5])
    rows[2]["label"] = ""
    data = load(rows, where={"ok": True, "lang": ["en", "de"]}, test=[{"text": t, "label": t} for t in "ab"])
    used = sorted([*data.lines["train"], *data.lines["validation"]])
    assert used == [n + 1 for n in range(60) if n % 3 != 2 and n % 5 != 2]
    with pytest.raises(InputError, match="no column is named lng"):
        load(labelled(20, lang=lambda n: "en"), where={"lng": "en"})
    with pytest.raises(InputError, match="`where` leaves no row"):
        load(rows, where={"lang": "es"})
