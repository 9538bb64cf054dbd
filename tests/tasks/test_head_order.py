"""A trained head is matched to numbered labels by what it predicts."""

import json
from pathlib import Path

import pytest
import torch

from hptune.models import head_order
from tests import tiny


def study(model, labels, **params):
    values = tiny.study(model, "classes", {"epochs": 0, **params}, task="classification")
    for seed, file in enumerate(values["data"].values()):
        rows = enumerate(tiny.rows("classes", 48, seed))
        tiny.write_csv(file, [{"text": row["text"], "label": labels[n % 3]} for n, row in rows])
    return values


@pytest.mark.parametrize(
    ("trained_on", "labels", "params", "said"),
    [
        (["bad", "good", "good"], [1, 0, 0], {}, "reordered to fit the training rows: 0 = good, 1 = bad."),
        (["bad", "good", "good"], [0, 1, 1], {}, "clearly better: 0 = bad, 1 = good."),
        (["a", "b", "c"], [1, 2, 0], {}, "reordered to fit the training rows: 0 = c, 1 = a, 2 = b."),
        ([0, 1, 2], [2, 0, 1], {}, "0 = 1, 1 = 2, 2 = 0."),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["z", "x", "y"], {}, "x = LABEL_1, y = LABEL_2, z = LABEL_0."),
        ([0, 1, 1], [1, 0, 0], {"loss": "BCEWithLogitsLoss"}, "0 = a high output, 1 = a low output."),
        (['["LABEL_0"]', '["LABEL_1"]', "[]"], ['["y"]', '["x"]', "[]"], {}, "x = LABEL_1, y = LABEL_0."),
    ],
)
def test_the_untuned_model_scores_as_it_does_on_its_own_labels(tiny_model, trained_on, labels, params, said):
    _, own = tiny.trained(study(tiny_model, trained_on, head="probe", **params), "trained")
    values = study("./trained", labels)
    run, recorded = tiny.trained(values)
    assert recorded["accuracy"] == own["accuracy"] > 0.7
    assert tiny.scores(values)["accuracy"] == tiny.scores(values, "model")["accuracy"] == own["accuracy"]
    assert any(notice.endswith(said) for notice in run.notices)


def test_a_head_with_the_datas_own_names_is_not_reordered(tiny_model):
    tiny.trained(study(tiny_model, "abb", head="probe"), "trained")
    assert tiny.scores(study("./trained", "baa"))["accuracy"] < 0.3


def test_a_taggers_numbered_tags_are_matched(tiny_model):
    def tagging(model, shift, **params):
        rows = [row["text"].split() for row in tiny.rows("texts")]
        tags = [[str((min("abcdef".index(word[0]), 2) + shift) % 3) for word in row] for row in rows]
        lines = [json.dumps({"tokens": row, "tags": own}) for row, own in zip(rows, tags, strict=True)]
        Path("tagged.jsonl").write_text("\n".join(lines))
        data = {"train": "tagged.jsonl", "validation": "tagged.jsonl"}
        return {"task": "token_classification", "data": data, "params": {"model": model, "epochs": 0, **params}}

    _, own = tiny.trained(tagging(tiny_model, 0, head="probe"), "trained")
    assert tiny.scores(tagging("./trained", 1, head="random"))["token_accuracy"] == own["token_accuracy"] > 0.7


def test_chance_alone_seldom_changes_the_order():
    torch.manual_seed(0)
    targets = torch.eye(2).repeat(20, 1)
    orders = [head_order.best_order(torch.randn(40, 2).softmax(1), targets) for _ in range(100)]
    assert orders.count([0, 1]) > 90
