"""The exports of Label Studio, doccano and Prodigy."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hptune.config.document import Document
from hptune.config.schema import DataSpec
from hptune.data.loading import read_split
from hptune.data.model_inputs import ModelInputs
from hptune.data.new_rows import new_rows, read_new_table
from hptune.tasks.registry import TASKS
from tests import tiny
from tests.data.test_layouts import jsonl, load, notices, refusal, rows
from tests.scaffold import test_init

TEXTS = [f"a question about order number {n}" for n in range(40)]
ONE = [["billing"], ["defect"], ["shipping"], ["defect"]] * 10
SEVERAL = [["billing"], ["billing", "defect"], ["shipping"], ["defect", "shipping"]] * 10
UNDONE = "nobody has labelled this one"


def as_json(value):
    Path("data.json").write_text(json.dumps(value))
    return "data.json"


def work(labels, who=1, control="topic", **keys):
    result = [{"from_name": control, "to_name": "body", "type": "choices", "value": {"choices": labels}}]
    return {"completed_by": who, "result": result if labels else [], "was_cancelled": False, **keys}


def task(n, text, *works):
    data = {"body": text, "channel": ("mail", "chat")[n % 2]}
    return {"id": n + 1, "data": data, "annotations": list(works), "predictions": [work(["guessed"])]}


def studio(labels):
    tasks = [task(n, text, work(labels[n])) for n, text in enumerate(TEXTS)]
    return as_json([*tasks, task(50, UNDONE), task(51, UNDONE, work(["cancelled"], was_cancelled=True))])


def flat_row(n, text, topic, who=1):
    about = {"annotation_id": who and f"{n}{who}", "annotator": who, "created_at": f"2025-03-01T10:0{n % 3}:00Z"}
    return {**about, "id": n + 1, "lead_time": n / 7, "text": text, "topic": topic}


def flat(labels, dump=lambda cell: cell):
    cells = [chosen[0] if len(chosen) == 1 else dump({"choices": chosen}) for chosen in labels]
    return [*(flat_row(n, text, cells[n]) for n, text in enumerate(TEXTS)), flat_row(50, UNDONE, None, None)]


def doccano(labels, dump=list, comments=()):
    return [{"id": n, "text": text, "Comments": comments, "label": dump(labels[n])} for n, text in enumerate(TEXTS)]


def prodigy(labels):
    names = ["billing", "defect", "shipping"]
    options = [{"id": n, "text": name} for n, name in enumerate(names)]
    about = {"options": options, "_view_id": "choice", "answer": "accept", "_annotator_id": "ann"}
    chosen = [list(map(names.index, row)) for row in labels]
    return [{"text": text, "_input_hash": n + 1, "accept": chosen[n], **about} for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("labels", [ONE, SEVERAL], ids=["one", "several"])
@pytest.mark.parametrize(
    "write",
    [
        studio,
        lambda labels: as_json(flat(labels)),
        lambda labels: tiny.write_csv("data.csv", flat(labels, json.dumps)),
        lambda labels: jsonl(doccano(labels)),
        lambda labels: tiny.write_csv("data.csv", doccano(labels, "#".join, "[]")),
        lambda labels: jsonl(prodigy(labels)),
    ],
    ids=["studio", "studio-min", "studio-csv", "doccano", "doccano-csv", "prodigy"],
)
def test_every_export_gives_the_annotators_classes_without_flags(write, labels):
    test_init.init(write(labels))
    _, data = tiny.prepare("study.yaml")
    expected = [(text, chosen if labels is SEVERAL else chosen[0]) for text, chosen in zip(TEXTS, labels, strict=True)]
    assert sorted(rows(data) + rows(data, "validation")) == sorted(expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda: as_json([*(task(n, t, work(ONE[n])) for n, t in enumerate(TEXTS)), task(50, UNDONE, work([]))]),
        lambda: jsonl([*doccano(ONE), {"id": 50, "text": UNDONE, "label": [], "Comments": []}]),
        lambda: jsonl([*prodigy(ONE), {"text": UNDONE, "_input_hash": 99, "accept": [], "answer": "ignore"}]),
    ],
)
def test_a_task_without_its_one_class_is_left_out_and_counted(write):
    file = write()
    data = load("classification", file, columns={"text": "body", "label": "topic"} if file == "data.json" else {})
    assert [text for text, _ in rows(data)] == TEXTS
    assert "1 of 41 tasks are cancelled or not annotated" in notices(data)


def test_among_several_labels_a_submitted_task_may_have_none():
    file = as_json([task(0, "both", work(["a", "b"])), task(1, "neither", work([])), task(2, UNDONE)])
    data = load("classification", file, columns={"text": "body", "label": "topic"})
    assert rows(data) == [("both", ["a", "b"]), ("neither", [])]


def test_a_split_in_which_no_row_has_two_labels_is_read_like_the_training_split():
    train, other = tiny.write_csv("a.csv", flat(SEVERAL, json.dumps)), tiny.write_csv("b.csv", flat(ONE))
    data = load("classification", train, validation=other, columns={"label": "topic"})
    assert data.splits["validation"]["label"].to_pylist() == ONE


VOTES = {"agreed": "aa", "majority": "abb", "tied": "ab", "alone": "a"}


@pytest.mark.parametrize("form", ["studio", "csv", "prodigy"])
def test_disagreement_is_counted_and_only_a_majority_settles_it(form):
    votes = [(n, text, who, vote) for n, text in enumerate(VOTES) for who, vote in enumerate(VOTES[text], 1)]
    if form == "studio":
        file = as_json([task(n, text, *(work([v]) for v in VOTES[text])) for n, text in enumerate(VOTES)])
    elif form == "csv":
        file = tiny.write_csv("data.csv", [flat_row(n, text, vote, who) for n, text, who, vote in votes])
    else:
        file = jsonl({"text": t, "_input_hash": n + 1, "accept": [v], "answer": "accept"} for n, t, _, v in votes)
    columns = {"text": "body" if form == "studio" else "text", "label": "label" if form == "prodigy" else "topic"}
    data = load("classification", file, columns=columns)
    assert rows(data) == [("agreed", "a"), ("majority", "b"), ("alone", "a")]
    assert re.search(r"disagree on 2, first at data.* settles 1, and 1 are left out", notices(data))


def test_the_ground_truth_outvotes_the_others():
    file = as_json([task(0, "x", work(["a"]), work(["a"]), work(["b"], ground_truth=True)), task(1, "y", work(["a"]))])
    assert rows(load("classification", file, columns={"text": "body", "label": "topic"})) == [("x", "b"), ("y", "a")]


def test_two_questions_are_asked_about_and_each_answer_works():
    def both(n):
        return {"result": work(ONE[n])["result"] + work(["yes" if n % 3 else "no"], control="urgent")["result"]}

    file = as_json([task(n, text, both(n)) for n, text in enumerate(TEXTS)])
    hints = re.findall(r"--columns label=\w+", test_init.refusal(file))
    for hint, classes in zip(hints, [("billing", "defect", "shipping"), ("no", "yes")], strict=True):
        test_init.init(file, *shlex.split(hint), "--to", name := f"{classes[0]}.yaml")
        assert tiny.prepare(name)[1].classes == classes


SPAN = {"start": 0, "end": 3}


@pytest.mark.parametrize(
    "record",
    [
        task(0, "Ann left", {"result": [{"from_name": "ner", "value": {**SPAN, "labels": ["PER"]}}]}),
        flat_row(0, "Ann left", json.dumps([{**SPAN, "labels": ["PER"]}])),
        {"id": 1, "text": "Ann left", "label": [[0, 3, "PER"]], "Comments": []},
        {"id": 1, "text": "Ann left", "entities": [{"id": 9, "start_offset": 0, "end_offset": 3, "label": "PER"}]},
        {"text": "Ann left", "tokens": [{"text": "Ann"}], "spans": [{**SPAN, "label": "PER"}], "answer": "accept"},
    ],
)
def test_entities_become_a_column_of_spans(record):
    table = read_split(DataSpec(train=as_json([record])), "train", Path.cwd(), [], ("table",))
    [[span]] = table.cells(table.names.index("spans"))
    assert (int(span.pop("start")), int(span.pop("end")), span) == (0, 3, {"label": "PER"})
    assert "tokens" not in table.names


def test_predict_reads_every_task_and_keeps_the_records():
    inputs = ModelInputs("classification", "classes", ["text"], "label", columns={"text": "body"})
    found = new_rows(read_new_table(studio(ONE), inputs, {}, {}), inputs, [("text",)], {})
    assert found.texts["text"].to_pylist() == [*TEXTS, UNDONE, UNDONE]
    assert found.original.column_names == ["id", "data", "annotations", "predictions"]


def test_a_separator_never_makes_classes_of_json():
    file = tiny.write_csv("data.csv", flat(SEVERAL, json.dumps))
    data = load("classification", file, columns={"label": "topic"}, label_separator=",")
    assert data.classes == ("billing", "defect", "shipping")
    file = tiny.write_csv("data.csv", [{"text": t, "label": SEVERAL[n]} for n, t in enumerate(TEXTS)])
    assert load("classification", file, label_separator=",").classes == data.classes


def test_a_separator_is_not_suggested_if_it_would_cut_names_apart():
    def file(*labels):
        return tiny.write_csv("data.csv", [{"text": t, "label": labels[n % 2]} for n, t in enumerate(TEXTS)])

    assert "label_separator" not in notices(load("classification", file("tea (hot, big)", "tea (hot, small)")))
    assert "holds objects" in refusal("classification", file('{"a": 1, "b": 0}', '{"a": 1, "b": 1}'))


def test_a_study_that_was_stored_with_verbatim_cells_keeps_its_rows():
    file = jsonl([*doccano(ONE), {"id": 50, "text": UNDONE, "label": [], "Comments": []}])
    stored = load("classification", file, verbatim=True)
    spec, document = DataSpec(train=file, validation=file), Document({}, Path.cwd(), origin="")
    data = TASKS["classification"].read_data(spec, document, stored.stored_rows)
    assert (data.summary, rows(data)[-1]) == (stored.summary, (UNDONE, []))
    assert TASKS["classification"].read_data(spec, document).summary != stored.summary


def test_where_chooses_annotators_before_their_votes_are_counted():
    file = as_json([task(n, text, work(["a"]), work(["a"], 2), work([text], 3)) for n, text in enumerate("xy")])
    data = load("classification", file, columns={"text": "body", "label": "topic"}, where={"annotator": 3})
    assert rows(data) == [("x", "x"), ("y", "y")]
