"""Failures and memory of real trainings in the child."""

from pathlib import Path

import pytest

import hptune
from tests import tiny
from tests.tiny import cli_json, invoke

pytestmark = pytest.mark.usefixtures("warm_child")

MOODY_LOSS = """
import psutil, torch
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

class Moody(CosineSimilarityLoss):
    def __init__(self, model, mood="fine"):
        super().__init__(model)
        self.mood, self.ballast = mood, torch.ones(5_000_000)
        self.cycle = [self]
        with open("memory.txt", "a") as file:
            print(psutil.Process().memory_info().rss, file=file)

    def forward(self, features, labels):
        if self.mood == "angry":
            raise RuntimeError("not today")
        if self.mood == "greedy":
            torch.empty(2**50)
        return super().forward(features, labels) * (float("nan") if self.mood == "lost" else 1)
"""


@pytest.fixture(autouse=True)
def _loss():
    Path("mine.py").write_text(MOODY_LOSS)


def test_a_failure_costs_one_trial_and_its_reason_is_stored(tiny_model):
    params = {
        "loss": "mine.py:Moody",
        "loss.mood": {"choices": ["angry", "lost", "greedy", "fine"], "default": "angry"},
    }
    file = tiny.save(tiny.study(tiny_model, params=params))
    invoke("run", file)
    reasons = {trial["params"]["loss.mood"]: trial["reason"] for trial in cli_json("trials", file)}
    assert reasons["angry"] == "RuntimeError: not today"
    assert "NaN" in reasons["lost"]
    assert reasons["greedy"].startswith("out of memory")
    result = hptune.load(file)
    assert (result.best.params, result.counts.failed, result.verdict.defaults) == ({"loss.mood": "fine"}, 3, None)
    assert 'raise RuntimeError("not today")' in next(Path("runs/study").glob("*/trial-0/output.log")).read_text()


def test_a_study_that_the_libraries_refuse_is_not_stored(tiny_model):
    file = tiny.save(
        tiny.study(tiny_model, task="classification", params={"optimizer": {"choices": ["AdamW", "A2GradExp"]}})
    )
    assert "study.yaml:15: params.optimizer cannot be A2GradExp" in invoke("run", file, status=2).stderr
    assert not Path("runs").exists()


def test_memory_is_flat_over_thirty_trials(tiny_model):
    params = {"loss": "mine.py:Moody", "epochs": 1, "lr": {"low": 0.001, "high": 0.1}}
    hptune.run(tiny.study(tiny_model, count=16, params=params, search={"trials": 30}), progress=False)
    sizes = list(map(int, Path("memory.txt").read_text().split()))
    # The untuned model is scored twice, with the loss too.
    assert len(sizes) == 32
    # Each trial holds 20 MB, so a leak would add 400 MB here.
    assert max(sizes[25:]) - max(sizes[:5]) < 50e6
