"""What is recorded is what ran: each parameter is found again on the live object."""

import shutil
from pathlib import Path

import pytest
import torch
from sentence_transformers.sentence_transformer import losses

from hptune.core.events import Evaluation, Step
from hptune.core.protocols import RunConfig
from tests import tiny


def of(kind, training):
    return [event for event in training.events() if isinstance(event, kind)]


def widest_input(training):
    widths = []
    embeddings = training.learner.model[0].model.embeddings
    embeddings.position_embeddings.register_forward_hook(lambda _, given, __: widths.append(int(given[0].max()) + 1))
    list(training.events())
    return max(widths)


def batch_sizes(training):
    sizes = set()
    training.learner.criterion.register_forward_pre_hook(
        lambda own, given: sizes.add(len(given[1])) if own.training else None
    )
    list(training.events())
    return sizes


def dropout_rates(training):
    return {module.p for module in training.learner.model.modules() if isinstance(module, torch.nn.Dropout)}


def group(training):
    return training.optimizer.param_groups[0]


MATRYOSHKA = {"loss": "MatryoshkaLoss", "loss.matryoshka_dims": [16, 8], "loss.loss": "AnglELoss"}
ADAPTIVE = {"loss": "AdaptiveLayerLoss", "loss.loss": "MatryoshkaLoss", "loss.loss.matryoshka_dims": [16]}
CASES = {
    "epochs": ({"epochs": 3}, lambda t: [e.epoch for e in of(Evaluation, t)], [1, 2, 3]),
    "evals_per_epoch": (
        {"evals_per_epoch": 2},
        lambda t: [e.steps[-1].number for e in of(Evaluation, t)],
        [3, 6, 9, 12],
    ),
    "lr": ({"lr": 0.0123}, lambda t: max(step.lr for step in of(Step, t)), 0.0123),
    "batch_size": ({"batch_size": 12}, batch_sizes, {12}),
    "accumulation_steps": ({"accumulation_steps": 4}, lambda t: len(of(Step, t)), 4),
    "optimizer": ({"optimizer": "lamb"}, lambda t: type(t.optimizer).__name__, "Lamb"),
    "optimizer.betas": ({"optimizer.betas": [0.8, 0.95]}, lambda t: group(t)["betas"], (0.8, 0.95)),
    "weight_decay": ({"weight_decay": 0.2}, lambda t: group(t)["weight_decay"], 0.2),
    "max_length": ({"max_length": 7}, widest_input, 7),
    "truncate_dim": ({"truncate_dim": 5}, lambda t: t.learner.model.encode("a1").shape, (5,)),
    "dropout": ({"dropout": 0.35}, dropout_rates, {0.35}),
    "loss": ({"loss": "cosinesimilarity"}, lambda t: type(t.learner.criterion), losses.CosineSimilarityLoss),
    "loss.scale": ({"loss.scale": 7.5}, lambda t: t.learner.criterion.scale, 7.5),
    "loss.loss": (MATRYOSHKA, lambda t: type(t.learner.criterion.loss), losses.AnglELoss),
    "loss.loss.scale": ({**MATRYOSHKA, "loss.loss.scale": 3}, lambda t: t.learner.criterion.loss.scale, 3),
    "loss.loss.loss": (
        {**ADAPTIVE, "loss.loss.loss": "AnglELoss"},
        lambda t: type(t.learner.criterion.loss.loss),
        losses.AnglELoss,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_parameter_reaches_the_live_object(tiny_model, name):
    params, look, expected = CASES[name]
    assert look(tiny.training(tiny.study(tiny_model, params=params))) == expected


def test_searched_models_are_each_loaded_once_and_start_untouched(tiny_model, tmp_path):
    tiny_model = shutil.copytree(tiny_model, str(tmp_path / "first"))
    other = str(tiny.encoder(tmp_path / "other", "distilbert"))
    task = tiny.task(tiny.study({"choices": [tiny_model, other]}, params={"max_length": {"choices": [5, None]}}))
    curves = []
    for model, length, kind in [
        (tiny_model, None, "bert"),
        (other, None, "distilbert"),
        (tiny_model, 5, "bert"),
        (tiny_model, None, "bert"),
    ]:
        training = task.start(RunConfig(task.study.space.settings({"model": model, "max_length": length}), 0))
        assert training.learner.model[0].model.config.model_type == kind
        curves.append(list(training.events()))
        # A second read would fail.
        Path(model, "model.safetensors").unlink(missing_ok=True)
    assert curves[0] == curves[3] != curves[2]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_training_runs_at_the_precision_and_evaluation_in_fp32(tiny_model, precision, dtype):
    training, seen = tiny.training(tiny.study(tiny_model, precision=precision)), set()
    layer = training.learner.model[0].model.encoder.layer[0].intermediate.dense
    layer.register_forward_hook(lambda module, _, out: seen.add((module.training, out.dtype)))
    list(training.events())
    assert seen == {(True, dtype), (False, torch.float32)}
    assert training.facts["precision"] == precision


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"max_length": {"low": 8, "high": 65}}, "has only 64 positions"),
        ({"loss.scal": 3}, "Did you mean scale?"),
        (
            {"loss": {"choices": ["CoSENTLoss", "CosineSimilarityLoss"]}, "loss.scale": 3},
            "not an argument of CosineSimilarityLoss",
        ),
        ({**MATRYOSHKA, "loss.scale": 3}, "are written loss.loss.scale"),
        ({"loss": "MatryoshkaLoss"}, "Add `loss.matryoshka_dims`"),
        ({**MATRYOSHKA, "loss.matryoshka_dims": [64]}, "cannot exceed"),
        ({"loss.scale": "big"}, "fails with scale=big"),
        ({"loss.similarity_fct": "pairwise_dot"}, "Did you mean pairwise_dot_score?"),
        ({"model": "."}, "does not load"),
    ],
)
def test_what_the_libraries_would_refuse_or_ignore_is_found_before_training(tiny_model, params, expected):
    assert expected in tiny.problems(tiny.study(tiny_model, params=params))
