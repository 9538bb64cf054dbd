"""A regression's scores and exports are on the data's own scale."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import hptune
from hptune.models import model_files
from tests import tiny


def study(model, low=10, step=5, score_range=True, task="classification", **params):
    values = tiny.study(model, "classes", {"epochs": 1, **params}, task=task)
    for seed, file in enumerate(values["data"].values()):
        rows = enumerate(tiny.rows("classes", 48, seed))
        tiny.write_csv(file, [{"text": row["text"], "score": low + step * (n % 3)} for n, row in rows])
    if score_range:
        values["data"]["score_range"] = [low, low + 2 * step]
    return values


def stock(values, folder="model", **options):
    answers = pipeline("text-classification", folder, **options)(tiny.column(values, "text"))
    return np.array([answer["score"] for answer in answers])


def errors(values, predicted):
    return np.abs(predicted - tiny.column(values, "score"))


def predicted(values, folder):
    printed = tiny.invoke("predict", folder, values["data"]["validation"]).stdout
    return np.array([float(row["prediction"]) for row in csv.DictReader(io.StringIO(printed))])


@pytest.fixture
def in_process(warm_child, monkeypatch):
    monkeypatch.setattr(model_files, "call_in_new_process", lambda _, function, *arguments: function(*arguments))


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("bert", {}),
        ("roberta", {"head": "probe"}),
        ("distilbert", {"head": "probe"}),
        ("gpt2", {"head": "probe"}),
        ("gpt2", {"task": "multitask"}),
    ],
)
def test_the_pipeline_has_the_recorded_errors_in_the_datas_own_unit(models, kind, params):
    values = study(models(kind), **params)
    _, recorded = tiny.trained(values)
    missed = errors(values, stock(values))
    assert (recorded["mae"], recorded["mse"]) == pytest.approx((missed.mean(), (missed**2).mean()), rel=1e-3)
    scored = tiny.scores(values, "model")
    assert (scored["mae"], scored["loss"]) == pytest.approx((recorded["mae"], recorded["loss"]), rel=1e-3)


def test_saving_leaves_the_run_as_it_was(tiny_model):
    values = study(tiny_model, head="probe")
    unsaved, run = list(tiny.training(values).events())[-1], tiny.training(values)
    run.save_model(Path("early"))
    assert list(run.events())[-1].metrics == unsaved.metrics


@pytest.mark.parametrize("score_range", [True, False])
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_mean_pooled_export_of_thousands_runs_in_fp16(models, kind, score_range):
    values = study(models(kind), 1000, 2000, score_range, head="probe", epochs=0)
    _, recorded = tiny.trained(values)
    assert errors(values, stock(values)).mean() == pytest.approx(recorded["mae"], rel=1e-3)
    np.testing.assert_allclose(stock(values, dtype=torch.float16), stock(values), atol=50)


def test_a_cross_encoder_gives_the_scores_and_not_their_sigmoid(tiny_model):
    values = tiny.study(tiny_model, "scored", {"epochs": 1}, task="classification")
    values["data"]["score_range"] = [0, 5]
    _, recorded = tiny.trained(values)
    pairs = list(zip(tiny.column(values, "text"), tiny.column(values, "text_pair"), strict=True))
    assert errors(values, CrossEncoder("model").predict(pairs)).mean() == pytest.approx(recorded["mae"], rel=1e-3)


@pytest.mark.parametrize(("kind", "head"), [("bert", "probe"), ("distilbert", "probe"), ("gpt2", "random")])
def test_a_study_that_starts_from_an_export_begins_with_its_predictions(models, kind, head):
    _, recorded = tiny.trained(study(models(kind), head=head))
    values = study("./model")
    for score_range in ([10, 20], [0, 25], None):
        values["data"]["score_range"] = score_range
        assert tiny.scores(values)["mae"] == pytest.approx(recorded["mae"], rel=1e-3)


def test_an_export_is_stretched_over_scores_in_another_unit(tiny_model):
    _, recorded = tiny.trained(study(tiny_model, head="probe"))
    assert tiny.scores(study("./model", 1000, 500))["mae"] == pytest.approx(100 * recorded["mae"], rel=1e-3)


@pytest.mark.slow
def test_every_format_gives_what_predict_gives(tiny_model, in_process):
    onnxruntime = pytest.importorskip("onnxruntime")
    values = study(tiny_model, adaptation="lora") | {"search": {"trials": 1}}
    hptune.run(file := tiny.save(values))
    for format in ("hf", "adapter", "onnx"):
        tiny.invoke("export", file, "--to", format, "--format", format)
    wanted = predicted(values, file)
    assert 10 < wanted.mean() < 20
    inputs = AutoTokenizer.from_pretrained("onnx")(tiny.column(values, "text"), padding=True, return_tensors="pt")
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    found = [session.run(None, {node.name: inputs[node.name].numpy() for node in session.get_inputs()})[0][:, 0]]
    found += [stock(values, "hf"), predicted(values, "hf"), predicted(values, "adapter")]
    for folder in ("adapter", tiny.cli_json("train", file)["model"] + "/adapter"):
        config = AutoConfig.from_pretrained(f"{folder}/model_config.json")
        base = AutoModelForSequenceClassification.from_pretrained(tiny_model, config=config)
        found.append(peft.PeftModel.from_pretrained(base, folder)(**inputs).logits.detach()[:, 0])
    for scores in found:
        np.testing.assert_allclose(scores, wanted, atol=1e-3)


@pytest.mark.parametrize(("kind", "low", "loss"), [("bert", 10, "BCEWithLogitsLoss"), ("gpt2", 1990, "MSELoss")])
def test_where_no_weights_can_give_the_score_the_card_says_how_to(models, kind, low, loss):
    values = study(models(kind), low, loss=loss)
    _, recorded = tiny.trained(values)
    assert f"`{low} + 10 * score`" in model_files.with_output_notes("", Path("model"))
    assert errors(values, low + 10 * stock(values)).mean() == pytest.approx(recorded["mae"], rel=1e-3)


def test_a_model_that_was_stored_on_the_scale_of_training_is_exported_on_the_datas(tiny_model, in_process):
    values = study(tiny_model, low=0, step=0.5, head="probe")
    tiny.trained(values)
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"score_range": [10, 20]}))
    stored = Path("model/model.safetensors").read_bytes()
    with model_files.for_export(Path("model"), trust_remote_code=False) as folder:
        np.testing.assert_allclose(stock(values, str(folder)), 10 + 10 * stock(values), atol=1e-3)
    assert Path("model/model.safetensors").read_bytes() == stored
