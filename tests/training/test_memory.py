"""Large models, activation checkpointing, and evaluations that run out of memory."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hptune.core.protocols import RunConfig
from hptune.runners.loop import loop_task
from hptune.training import adapters, large_models
from tests import tiny

TASKS = [
    ("bert", "embedding", "scored"),
    ("bert", "classification", "classes"),
    ("llama", "causal_lm", "generated"),
    ("gpt2", "multitask", "classes"),
    ("t5", "seq2seq", "generated"),
]
LORA = {"adaptation": "lora"}


@pytest.fixture
def large(models, monkeypatch):
    """Makes a study in bf16, in which a tiny model counts as large."""
    monkeypatch.setattr(large_models, "LARGE_MODEL_WEIGHTS", 1000)

    def study(kind="llama", task="causal_lm", shape="generated", params=LORA, precision="bf16"):
        return tiny.study(models(kind), shape, {"epochs": 1, **params}, count=24, task=task, precision=precision)

    return study


def start(task, **facts):
    return task.start(RunConfig(task.study.space.defaults(), 0, facts))


def bf16_weights(run):
    return {name: weight for name, weight in run.learner.module.named_parameters() if weight.dtype == torch.bfloat16}


def keep(run, folder="kept"):
    Path(folder).mkdir()
    run.save_kept_model(Path(folder))
    return Path(folder).absolute()


@pytest.mark.parametrize("params", [LORA, {"adaptation": "adapters"}, {"freeze": 1}], ids=str)
@pytest.mark.parametrize(("kind", "task", "shape"), TASKS)
def test_trials_share_the_frozen_weights_and_the_saved_model_has_the_recorded_score(large, kind, task, shape, params):
    values = large(kind, task, shape, params) | ({} if task == "embedding" else {"metric": "loss"})
    warm = tiny.task(values)
    first = start(warm)
    frozen, events = bf16_weights(first), list(first.events())
    assert first.facts["frozen_precision"] == "bf16"
    assert first.facts["fast_path"]
    assert frozen
    assert not frozen.keys() & first.adaptation.trained.keys()

    second = start(warm)
    assert all(weight.data_ptr() == frozen[name].data_ptr() for name, weight in bf16_weights(second).items())
    assert list(second.events()) == events

    metric, folder = warm.study.metric.name, keep(first)
    recorded = pytest.approx(events[-1].metrics[metric], rel=1e-4)
    assert tiny.scores(values, folder)[metric] == recorded
    assert warm.score(RunConfig(first.settings, 0, first.facts), folder, "validation")[metric] == recorded


def test_a_large_lora_trial_is_checked_trained_and_scored_without_a_copy_of_the_model(large, monkeypatch):
    for owner, name in ((tempfile, "TemporaryFile"), (adapters, "_linear_like"), (loop_task, "plain_model")):
        monkeypatch.setattr(owner, name, None)
    task = tiny.task(large())
    assert not list(task.problems())
    untuned = task.score(RunConfig(task.study.space.defaults(), 0), None, "validation")["loss"]
    last = list((run := start(task)).events())[-1]
    saved = task.score(RunConfig(run.settings, 0, run.facts), keep(run), "validation")["loss"]
    assert saved == pytest.approx(last.metrics["loss"], rel=1e-6)
    assert saved < untuned


@pytest.mark.parametrize(
    ("auto_class", "case"),
    [(AutoModelForSequenceClassification, TASKS[1]), (AutoModelForCausalLM, (*TASKS[2], {"freeze": 1}))],
)
def test_the_library_loads_a_whole_saved_model_without_rounding_what_it_learned(large, auto_class, case):
    run = tiny.training(large(*case))
    assert auto_class.from_pretrained(keep(run)).dtype == torch.float32


def test_a_large_trial_resumes_to_the_unbroken_run(large, tmp_path):
    values = large(params={**LORA, "epochs": 2})
    events = (run := tiny.training(values)).events()
    next(events)
    run.save_checkpoint(tmp_path)
    rest = list(events)
    (resumed := tiny.training(values)).restore(tmp_path)
    assert list(resumed.events()) == rest


@pytest.mark.parametrize(
    ("changes", "facts"),
    [({"params": {}}, {}), ({"precision": "fp32"}, {}), ({}, {"device": "cpu", "precision": "bf16"})],
    ids=["all weights train", "fp32", "a trial that began on fp32 weights"],
)
def test_other_runs_of_a_large_model_keep_it_in_fp32(large, changes, facts):
    run = start(tiny.task(large(**changes)), **facts)
    assert not bf16_weights(run)
    assert "frozen_precision" not in run.facts


def test_a_small_model_stays_in_fp32(large, monkeypatch):
    monkeypatch.setattr(large_models, "LARGE_MODEL_WEIGHTS", 1_000_000)
    assert not bf16_weights(tiny.training(large()))


@pytest.mark.parametrize("keys", [{}, {"fast_path": False}, {"precision": "bf16"}], ids=str)
@pytest.mark.parametrize("params", [{}, {**LORA, "freeze": 1}], ids=["full", "lora"])
@pytest.mark.parametrize(("kind", "task", "shape"), [*TASKS, ("modernbert", "classification", "classes")])
def test_activation_checkpointing_runs_layers_twice_for_the_same_run(models, kind, task, shape, params, keys):
    values = tiny.study(models(kind), shape, {"epochs": 1, "dropout": 0.2, **params}, count=16, task=task) | keys
    results = []
    for recomputes in (False, True):
        run, calls = tiny.training(values | {"activation_checkpointing": recomputes}), []
        *_, last = (layer for layer in run.learner.model.modules() if type(layer).__name__.endswith("Attention"))
        last.register_forward_pre_hook(lambda layer, _, calls=calls: calls.append(layer.training))
        results.append(([step.loss for step in list(run.events())[-1].steps], sum(calls)))
    (losses, passes), (recomputed_losses, recomputed_passes) = results
    assert recomputed_losses == pytest.approx(losses, rel=1e-5)
    assert recomputed_passes == 2 * passes


def test_activation_checkpointing_is_refused_for_a_model_that_lacks_it(models):
    problems = tiny.problems(tiny.study(models("mpnet"), activation_checkpointing=True))
    assert "no activation checkpointing. Remove activation_checkpointing." in problems


def test_the_export_does_not_ask_for_activation_checkpointing(models):
    values = tiny.study(models("llama"), "generated", {"epochs": 1}, task="causal_lm", activation_checkpointing=True)
    tiny.trained(values)
    config = json.loads(Path("model/config.json").read_text())
    assert config["use_cache"]
    assert not config.get("gradient_checkpointing")


def limit_evaluation(run, max_tokens):
    def refuse(table, ids):
        if not table.training and ids[0].numel() > max_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    for table in run.learner.model.modules():
        if isinstance(table, torch.nn.Embedding) and table.num_embeddings == len(tiny.WORDS):
            table.register_forward_pre_hook(refuse)
    return run


@pytest.mark.parametrize(("kind", "task", "shape"), TASKS)
def test_an_evaluation_halves_its_batches_until_they_fit(models, capsys, kind, task, shape):
    values = tiny.study(models(kind), shape, {"epochs": 1}, count=16, task=task)
    wanted = list(tiny.training(values).events())[-1].metrics
    assert list(limit_evaluation(tiny.training(values), 90).events())[-1].metrics == pytest.approx(wanted, rel=1e-4)
    assert "Out of memory in an evaluation" in capsys.readouterr().out


def test_an_evaluation_fails_if_one_row_does_not_fit(tiny_model):
    with pytest.raises(torch.OutOfMemoryError):
        list(limit_evaluation(tiny.training(tiny.study(tiny_model)), 1).events())
