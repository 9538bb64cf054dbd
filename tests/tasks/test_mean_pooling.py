"""What becomes of a mean-pooled export's added layer in other tasks and other trainers."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from hptune.core.protocols import RunConfig
from hptune.models import mean_pooling, model_files
from tests import tiny


def export(model):
    values = tiny.study(model, "classes", {"head": "probe", "epochs": 0}, task="classification")
    return values, tiny.trained(values, "export")[1]


def depth(folder):
    return json.loads(Path(folder, "config.json").read_text())["num_hidden_layers"]


def tagging(model):
    rows = [row["text"].split() for row in tiny.rows("texts")]
    lines = [json.dumps({"tokens": row, "tags": ["B-X" if "0" in word else "O" for word in row]}) for row in rows]
    Path("tagged.jsonl").write_text("\n".join(lines))
    params = {"model": model, "epochs": 0, "head": "probe"}
    return {"task": "token_classification", "data": {"train": "tagged.jsonl"}, "params": params, "precision": "fp32"}


def embedding(model):
    return tiny.study(model, "scored", {"epochs": 0})


@pytest.mark.parametrize("study", [tagging, embedding])
def test_another_task_sees_the_model_without_the_layer(tiny_model, study):
    export(tiny_model)
    assert tiny.trained(study("./export"))[1] == pytest.approx(tiny.scores(study(tiny_model)), abs=1e-4)
    assert (depth("export"), depth("model")) == (3, 2)
    tasks = [tiny.task(study(model)) for model in ("./export", tiny_model)]
    screened = [task.screen(RunConfig(task.study.space.defaults(), 0), 24).score for task in tasks]
    assert screened[0] == pytest.approx(screened[1], abs=1e-3)


def test_a_lora_embedding_trial_keeps_a_whole_model_since_its_base_has_the_layer(tiny_model):
    export(tiny_model)
    run = tiny.training(tiny.study("./export", "scored", {"adaptation": "lora"}))
    assert run.adapter
    assert not run.adapter_alone


def test_a_layer_that_was_saved_with_its_gain_in_one_matrix_is_saved_again(tiny_model, monkeypatch):
    export(tiny_model)
    model, ids = AutoModelForSequenceClassification.from_pretrained("export"), torch.tensor([[0, 9, 12, 2]])
    wanted, layer = model(ids).logits, model.bert.encoder.layer[-1]
    layer.attention.self.value.weight.data, layer.attention.output.dense.weight.data = (
        torch.eye(16),
        256 * torch.eye(16),
    )
    layer.output.LayerNorm.weight.data.fill_(1)
    model.bert.pooler.dense.weight.data /= 1024
    model.classifier.weight.data *= 8
    model.save_pretrained("stored")
    monkeypatch.setattr(model_files, "call_in_new_process", lambda _, function, *arguments: function(*arguments))
    with model_files.for_export(Path("stored"), trust_remote_code=False) as folder:
        again = AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(again(ids).logits, wanted)
    assert torch.equal(again.bert.pooler.dense.weight, torch.eye(16))


def test_a_multitask_exports_language_model_has_no_added_layer(tiny_model):
    _, recorded = export(tiny_model)
    values = tiny.study("./export", "classes", {"epochs": 0}, task="multitask")
    assert tiny.trained(values)[1]["classification_loss"] == pytest.approx(recorded["loss"], abs=1e-4)
    assert (depth("model"), depth("model/language_model")) == (3, 2)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_a_stock_trainer_can_train_it_further(models, kind):
    values, recorded = export(models(kind))
    model, tokenizer = (auto.from_pretrained("export") for auto in (AutoModelForSequenceClassification, AutoTokenizer))

    def rows(split):
        pairs = zip(tiny.column(values, "text", split), tiny.column(values, "label", split), strict=True)
        return [{**tokenizer(text), "labels": model.config.label2id[label]} for text, label in pairs]

    arguments = TrainingArguments("out", max_steps=5, weight_decay=0.01, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=rows("train"), processing_class=tokenizer)
    before = trainer.predict(rows("validation"))
    trainer.train()
    after = trainer.predict(rows("validation"))
    assert abs(after.predictions - before.predictions).max() < 0.25 * abs(before.predictions).max()
    assert after.metrics["test_loss"] < recorded["loss"] + 0.05
    assert mean_pooling.unfold(model)


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_the_code_on_the_card_leaves_the_layer_out(models, kind):
    export(models(kind))
    code = re.search(r"`(AutoModel.*)`", model_files.with_output_notes("", Path("export")))[1]
    backbone = eval(code, {"AutoModel": AutoModel, "folder": "export"})
    ids = torch.tensor([[0, 9, 12, 2]])
    torch.testing.assert_close(backbone(ids)[0], AutoModel.from_pretrained(models(kind))(ids)[0])
