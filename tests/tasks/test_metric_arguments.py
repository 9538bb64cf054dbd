import itertools
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from hptune.core.errors import InputError
from hptune.core.metric_arguments import argument_roles
from hptune.models.criterion import Criterion
from tests import tiny

TORCH = ("predictions", "targets", "model")
CLASSIFICATION = ("predictions", "targets", "probabilities", "classes", "rows")


def roles(arguments, offered):
    found = argument_roles(eval(f"lambda {arguments}: 0"), "own.py:metric", offered)
    return [found[name] for name in arguments.split(", ")]


@pytest.mark.parametrize("offered", [TORCH, CLASSIFICATION])
@pytest.mark.parametrize(
    ("predictions", "targets"),
    [
        ("y_pred", "y_true"),
        ("predicted", "actual"),
        ("predicted_labels", "labels"),
        ("logits", "y"),
        ("y_hat", "y"),
        ("input", "target"),
        ("hypotheses", "references"),
        ("structured_output", "labels"),
        ("actual_output", "labels"),
        ("actual_output", "expected_output"),
        ("predicted_output", "actual_output"),
        ("output", "target_output"),
        ("labels", "true_labels"),
        ("y_pred", "trueScores"),
        ("x", "gt"),
    ],
)
def test_names_settle_the_roles_in_either_order(predictions, targets, offered):
    assert roles(f"{predictions}, {targets}", offered) == ["predictions", "targets"]
    assert roles(f"{targets}, {predictions}", offered) == ["targets", "predictions"]


def test_scores_are_probabilities_unless_they_are_the_true_ones():
    assert roles("pred_scores, true_scores", CLASSIFICATION) == ["probabilities", "targets"]
    assert roles("pred_scores, true_scores", TORCH) == ["predictions", "targets"]
    assert roles("target_probs, labels", CLASSIFICATION) == ["probabilities", "targets"]


@pytest.mark.parametrize(
    "arguments",
    ["actual, expected", "pred, output", "y_true, y_score, labels", "probs, t", "a, b, c", "expected_output, actual"],
)
def test_names_that_do_not_settle_the_roles_are_refused_with_the_names_to_use(arguments):
    with pytest.raises(InputError, match=r"own.py:metric: .*predictions, targets, probabilities"):
        roles(arguments, CLASSIFICATION)


def test_no_two_arguments_get_one_thing():
    names = ["a", "y", "labels", "true_labels", "actual", "out", "target_output", "scores", "true_scores", "targets"]
    for chosen in (*itertools.permutations(names, 2), *itertools.permutations(names, 3)):
        with suppress(InputError):
            assert len(set(roles(", ".join(chosen), CLASSIFICATION))) == len(chosen)


def test_a_torch_study_scores_rightly_or_is_refused_before_its_first_trial(child_in_process):
    Path("noise.py").write_text(
        "import torch\n"
        "def net(): return torch.nn.Linear(2, 1)\n"
        "def points(): return torch.randn(40, 2), torch.randn(40, 1)\n"
        "def mae(actual_output, expected_output): return (actual_output - expected_output).abs().mean()\n"
        "def unclear(output, prediction): return 0\n"
    )
    params = {"model": "noise.py:net", "loss": "L1Loss", "epochs": 1, "lr": 0.1}
    values = {"task": "torch", "data": {"train": "noise.py:points"}, "params": params}
    _, recorded = tiny.trained(values | {"extra_metrics": ["noise.py:mae"]})
    assert recorded["mae"] == pytest.approx(recorded["loss"])
    assert "would get the same predictions" in tiny.problems(values | {"extra_metrics": ["noise.py:unclear"]})


@pytest.mark.parametrize(
    ("arguments", "output"),
    [("y_true, y_pred", "y_pred"), ("labels, logits", "logits"), ("y, t", "y"), ("output, target_output", "output")],
)
def test_a_loss_gets_the_outputs_where_its_names_ask_for_them(arguments, output):
    Path("loss.py").write_text(f"def loss({arguments}): return {output}\n")
    assert Criterion("loss.py:loss", {}, Path.cwd())(torch.tensor(1.0), torch.tensor(2.0)) == 1
