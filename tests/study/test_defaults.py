"""A study that leaves a key out gets what `init` would write, and a stored study keeps what it began with."""

from dataclasses import replace
from pathlib import Path

import pytest

import hptune
from hptune.study.identity import refuse_changes
from hptune.study.open import Target
from hptune.tasks.registry import TASKS
from hptune.training.parameters import LOOP_PARAMETERS
from tests import tiny, tiny_chat


def imbalanced():
    rows = enumerate(tiny.rows("classes", 100))
    return tiny.write_csv("data.csv", [{"text": row["text"], "label": "ham" if n < 92 else "spam"} for n, row in rows])


def described(values):
    study = tiny.prepare(values)[0]
    return study.metric.name, {branch.label: branch.domain for branch in study.space.branches}


@pytest.mark.parametrize("model", [None, "my/encoder"])
@pytest.mark.parametrize(
    ("task", "shape"), [("classification", None), ("embedding", "pairs"), ("causal_lm", "generated")]
)
def test_a_bare_study_is_the_one_that_init_writes(task, shape, model):
    data = tiny.write_csv("data.csv", tiny.rows(shape, 100)) if shape else imbalanced()
    tiny.invoke("init", data, "--task", task, *(["--model", model] if model else []))
    bare = {"task": task, "data": {"train": str(data)}, **({"params": {"model": model}} if model else {})}
    if task == "embedding" and not model:
        assert tiny.prepare(bare)[0].awaits_screening
    else:
        assert described(bare) == described("study.yaml")


def test_a_classifier_starts_from_a_probe_and_weighs_rare_classes(tiny_model):
    bare = {"task": "classification", "data": {"train": str(imbalanced())}, "params": {"model": tiny_model}}
    study = tiny.prepare(bare)[0]
    settings = study.space.defaults()
    assert (study.metric.name, settings["head"], settings["class_weights"]) == ("macro_f1", "probe", "balanced")
    assert "class_weights" not in tiny.prepare(bare | {"metric": "accuracy"})[0].space.defaults()


def test_scores_are_trained_on_as_0_to_1(join, tiny_model):
    rows = [row | {"score": 1000 + 40 * number} for number, row in enumerate(tiny.rows("scored", 100))]
    data = {"train": str(tiny.write_csv("data.csv", rows))}
    bare = {"task": "classification", "data": data, "params": {"model": tiny_model}}
    assert tiny.prepare(bare)[1].score_range == (1000, 4960)
    record, written = join(bare).record, bare | {"data": data | {"score_range": [1000, 4960]}}
    for values in (bare, written):
        refuse_changes(record, *Target.of(values).open(record))


def test_a_model_with_a_chat_template_is_trained_through_it(tmp_path, models):
    def uses_template(model, **params):
        values = tiny.study(str(model), "generated", params, task="causal_lm")
        return tiny.prepare(values)[0].space.defaults().get("chat_template")

    chat_model = tiny_chat.model(tmp_path / "chat", "chatml")
    assert uses_template(chat_model) is True
    assert uses_template(chat_model, chat_template=False) is False
    assert uses_template(models("gpt2")) is None


def with_other_defaults(monkeypatch, **changes):
    task = TASKS["embedding"]
    parameters = {name: replace(task.parameters[name], **fields) for name, fields in changes.items()}
    monkeypatch.setitem(TASKS, "embedding", replace(task, parameters={**task.parameters, **parameters}))


def test_a_stored_study_keeps_its_defaults_when_hptunes_change(join, tiny_model, monkeypatch):
    values = tiny.study(tiny_model) | {"params": {"model": tiny_model}}
    began = join(values)
    with_other_defaults(monkeypatch, epochs={"default": 7}, lr={"default": 1e-3}, batch_size={"default": 4})
    assert tiny.prepare(values)[0].space != began.study.space
    study, data = Target.of(values).open(began.record)
    assert study.space == began.study.space
    refuse_changes(began.record, study, data)


@pytest.mark.usefixtures("child_in_a_thread")
def test_a_stored_study_trains_with_its_own_implied_values(tiny_model, monkeypatch):
    file = tiny.save(tiny.study(tiny_model, params={"epochs": 1}, search={"trials": 1}))
    recorded = hptune.run(file, progress=False).trials[0].evaluations[0].metrics.loss
    monkeypatch.setitem(LOOP_PARAMETERS, "l2", replace(LOOP_PARAMETERS["l2"], implied=10.0))
    with_other_defaults(monkeypatch, l2={"implied": 10.0})

    def loss(*flags):
        return tiny.cli_json("train", file, *flags)["evaluations"][0]["metrics"]["loss"]

    assert loss("--trial", 0) == pytest.approx(recorded, rel=1e-5)
    assert loss("--set", "name=new") != pytest.approx(recorded, rel=1e-5)


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        ({"lr": {"high": 1.0}}, None),
        ({"lr": {"low": 1e-6, "high": 1e-2, "log": True}}, None),
        ({"epochs": 3}, None),
        ({"l2": 0}, None),
        ({"epochs": 4}, "params.epochs was 3 and is now 4"),
        ({"weight_decay": None}, "params.weight_decay was 0.5 and is now"),
    ],
)
def test_edits_to_a_study_that_began_with_defaults(join, tiny_model, edit, refusal):
    values = tiny.study(tiny_model) | {"params": {"model": tiny_model, "weight_decay": 0.5}}
    record = join(values).record
    values["params"] = {name: value for name, value in (values["params"] | edit).items() if value is not None}
    study, data = Target.of(values).open(record)
    if refusal:
        with pytest.raises(hptune.InputError, match=refusal):
            refuse_changes(record, study, data)
    else:
        refuse_changes(record, study, data)
        searched = {branch.name: branch.domain for branch in study.space.searched}
        assert searched.keys() == {"lr", "warmup_ratio", "batch_size"}
        assert searched["lr"].high == edit.get("lr", {"high": searched["lr"].high})["high"]


@pytest.mark.usefixtures("child_in_a_thread")
def test_a_grown_file_is_refused(tiny_model):
    values = tiny.study(tiny_model, params={"epochs": 1}, search={"trials": 1})
    hptune.run(values, progress=False)
    with Path(values["data"]["train"]).open("a") as file:
        file.write("one more,row here,0.5\n")
    with pytest.raises(hptune.InputError, match="rows that were added"):
        hptune.run(values, progress=False)
