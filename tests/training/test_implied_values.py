"""A stored study passes the implied values that it recorded in each run's settings."""

from pathlib import Path

import pytest

from hptune.core.protocols import RunConfig
from hptune.training.parameters import with_implied
from tests import tiny


def curve(task, settings):
    return list(task.start(RunConfig(settings, 0)).events())


def implied(task):
    return {name: known.implied for name, known in task.study.task.parameters.items() if known.implied is not None}


@pytest.mark.parametrize(("kind", "name"), [("t5", "seq2seq"), ("gpt2", "causal_lm")])
def test_todays_implied_values_change_no_run(models, kind, name):
    Path("own.py").write_text("def falling(step, factor=0.9):\n    return factor**step")
    params = {"epochs": 1, "scheduler": "own.py:falling"}
    task = tiny.task(tiny.study(models(kind), "generated", params, count=16, task=name))
    settings = task.study.space.defaults()
    assert curve(task, with_implied(settings, implied(task))) == curve(task, settings)


@pytest.mark.parametrize(
    ("params", "recorded"),
    [
        ({}, {"l2": 0.1}),
        ({"freeze": None}, {"freeze": 1}),
        ({}, {"max_target_length": 2}),
        ({"adaptation": "lora"}, {"lora.r": 2}),
        ({"scheduler": "cosine_with_restarts", "batch_size": 4}, {"scheduler.cycles": 1}),
    ],
    ids=str,
)
def test_a_recorded_implied_value_acts_like_a_written_one(models, params, recorded):
    task = tiny.task(tiny.study(models("t5"), "generated", {"epochs": 1, **params}, count=16, task="seq2seq"))
    settings = task.study.space.defaults()
    as_recorded = curve(task, with_implied(settings, implied(task) | recorded))
    assert as_recorded == curve(task, settings | recorded) != curve(task, settings)
