"""The estimate of the time left, against the truth on a simulated clock."""

import pytest

from benchmarks.simulation import relative_error, times_left
from hptune.core.events import Evaluation
from hptune.storage import catalog, confirmations
from hptune.storage.claims import Claims
from hptune.tracking import progress
from hptune.tracking.observer import Outlook, TrialStart
from tests.curves import UNIT, rising, study


def score(settings, epoch):
    return rising(settings, epoch)["score"]


def follow(claims, **options):
    return times_left(claims, score, lambda settings: 60, **options)


@pytest.mark.parametrize(
    ("search", "workers"),
    [
        ({"trials": 12}, 1),
        ({"trials": 12}, 3),
        ({"total_epochs": 56}, 1),
        ({"timeout": 3360}, 1),
        ({"trials": 9, "pruner": "median"}, 1),
    ],
)
def test_the_estimate_follows_a_study_with_pruning(join, search, workers):
    values = study({"x": UNIT | {"default": 0.5}}, sampler="random", **search)
    pairs = follow(join(values), workers=workers)
    assert len(pairs) >= 8
    assert relative_error(pairs) < 0.3
    estimated, true = pairs[-1]
    assert estimated == pytest.approx(true, abs=120)


@pytest.mark.parametrize(
    ("params", "search"),
    [
        ({}, {"trials": 3}),
        ({}, {"timeout": 500}),
        ({}, {"trials": 50, "timeout": 500}),
        ({"x": {"choices": [0.1, 0.2, 0.3]}}, {"trials": 50}),
    ],
)
def test_the_estimate_is_exact_without_pruning(join, params, search):
    pairs = follow(join(study({"epochs": 3, **params}, pruner="none", **search)))
    assert len(pairs) >= 8
    assert relative_error(pairs) < 1e-6


def test_an_extended_study_has_an_estimate_from_its_first_epoch(join):
    follow(join(study({"epochs": 2}, pruner="none", trials=2)))
    assert follow(join(study({"epochs": 2}, pruner="none", trials=4)))[0] == (240, 240)


def test_the_time_between_short_epochs_counts(join):
    pairs = follow(join(study({"epochs": 4}, pruner="none", trials=4)), overhead=120)
    assert pairs[-4] == pytest.approx((720, 720))


def test_confirm_counts_each_rerun_at_the_pace_of_its_settings(join):
    search = join(study({"epochs": 2, "x": {"choices": [0.1, 0.9]}}, pruner="none", trials=2))
    follow(search)
    record = confirmations.request(search.database, search.record, 2, [1, 2, 3], search.outputs)
    catalog.update(search.database, record, active_seconds=0)
    reruns = Claims(search.database, record, search.study, type(search.policy))
    pairs = times_left(reruns, score, lambda settings: 100 * settings["x"])
    assert pairs[-8] == pytest.approx((400, 400))


def test_the_display_asks_again_after_an_evaluation(capsys):
    clock, estimates = [0.0], iter([1920, 60])
    with progress.Progress(live=False, clock=lambda: clock[0]) as display:
        display.metric = "score"
        display.outlook(Outlook(None, lambda: next(estimates)))
        display.trial_started(TrialStart(0, {}, {"epochs": 3}, {}))
        for epoch, seconds in ((1, 0.0), (2, 30.0)):
            clock[0] = seconds
            display.evaluation(Evaluation(epoch, epoch, {"score": 1.0}, False))
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert "about 32m00s left" in first
    assert "about 1m00s left" in second
