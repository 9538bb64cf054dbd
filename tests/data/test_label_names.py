"""`data.label_names`."""

import json
from pathlib import Path

import pytest

from hptune.config.paths import with_absolute_paths
from hptune.study.bundles import Bundle
from tests import tiny
from tests.data.test_annotations import TEXTS
from tests.data.test_layouts import jsonl, load, notices, refusal, rows, text_file
from tests.scaffold.test_init import init

NAMES = ["joy", "anger", "fear"]


def labelled(*labels, file="data.jsonl"):
    return jsonl(
        ({"text": f"{text} in {file}", "label": label} for text, label in zip(TEXTS, labels, strict=False)), file
    )


def labels_of(data, split="train"):
    return data.splits[split]["label"].to_pylist()


@pytest.mark.parametrize(
    "written",
    ["joy\nanger\nfear", "\ufeffjoy \r\nanger\r\nfear\r\n\r\n", "1\tanger\n0\tjoy\n2\tfear", json.dumps(NAMES)],
)
def test_names_are_read_from_a_file_in_any_usual_form(written):
    data = load("classification", labelled(2, 0, 1.0), label_names=text_file(written, "names.txt"))
    assert labels_of(data) == ["fear", "joy", "anger"]


@pytest.mark.parametrize("labels", [([0, 2], [1]), ([1, 0, 1], [0, 1, 0]), ("[0, 2]", "[1]")])
def test_several_labels_are_named(labels):
    assert labels_of(load("classification", labelled(*labels), label_names=NAMES)) == [["fear", "joy"], ["anger"]]


def test_numbers_from_one_are_told_by_all_splits_together():
    data = load("classification", labelled(1, 2, 3), validation=labelled(1, 2, file="b.jsonl"), label_names=NAMES)
    assert (labels_of(data), labels_of(data, "validation")) == (NAMES, NAMES[:2])
    assert "Check that label 1 is 'anger'" in notices(load("classification", labelled(1, 2), label_names=NAMES))


@pytest.mark.parametrize(
    ("labels", "names", "cause"),
    [
        ((0, 3), NAMES, "the label '3' has no name"),
        (("0", "1,2"), NAMES, 'add `label_separator: ","`'),
        ((0, -1), NAMES, "the label '-1' has no name"),
        ((0, 1), ["a", "A"], "'a' names 2 labels"),
        ((0, 1), ["a", "", "b"], "name 2 is blank"),
        ((0, 1), "gone.txt", "gone.txt: no such file"),
    ],
)
def test_names_that_do_not_fit_are_refused(labels, names, cause):
    assert cause in refusal("classification", labelled(*labels), label_names=names)


@pytest.mark.parametrize(
    "write",
    [
        lambda: jsonl([{"tokens": ["Ann", "Lee", "left"], "tags": [1, 2, 0]}] * 20),
        lambda: tiny.write_csv("a.csv", [{"tokens": ["Ann", "Lee", "left"], "tags": [1, 2, 0]}] * 20),
        lambda: text_file("Ann 1\nLee 2\nleft 0\n\n" * 20),
    ],
)
def test_numbered_tags_become_entities(write):
    data = load("token_classification", write(), label_names=["O", "B-PER", "I-PER"])
    assert rows(data)[0] == (["Ann", "Lee", "left"], ["B-PER", "I-PER", "O"])


def test_init_finds_the_names_beside_the_data_and_they_travel_with_the_study():
    Path("set").mkdir()
    text_file("".join(f"{text}\t{('0', '1', '0,2', '2')[n % 4]}\n" for n, text in enumerate(TEXTS)), "set/all.tsv")
    text_file("\n".join(NAMES), "set/labels.txt")
    init("set", "--to", "studies/a.yaml")
    study, data = tiny.prepare("studies/a.yaml")
    assert (data.classes, data.shapes["train"].labels) == (("anger", "fear", "joy"), "set")
    bundle = Bundle(study)
    assert bundle.files[bundle.changes["data"]["label_names"]] == Path("set/labels.txt").resolve()


def test_init_ignores_names_that_are_for_other_data():
    text_file("\n".join(NAMES), "labels.txt")
    init(labelled(*[0, 7] * 20))
    assert tiny.prepare("study.yaml")[1].classes == ("0", "7")


def test_listed_names_are_not_taken_for_paths():
    assert with_absolute_paths({"label_names": NAMES}, ("data",), Path("/a")) == {"label_names": NAMES}
