"""Failures that spread to later trials."""

import random

import pytest

import hptune
from hptune.core.metrics import Goals, Metric
from hptune.search.history import History
from hptune.search.records import State, TrialRecord
from hptune.worker.failures import FailureWatch
from tests.processes import quick_study, trials


def test_a_sticky_error_fails_one_trial_only():
    code = """
broken = False
def objective(params, trial):
    global broken
    broken = broken or trial.number == 1
    if broken:
        raise RuntimeError("CUDA error: device-side assert triggered")
    return params["x"]
"""
    file = quick_study(code=code, trials=4)
    hptune.run(file, progress=False)
    assert [trial["state"] for trial in trials(file)] == ["complete", "failed", "complete", "complete"]


def test_a_study_stops_when_trials_begin_to_fail_alike():
    code = "def objective(params, trial):\n    return 1 if trial.number < 2 else float('nan')"
    file = quick_study(code=code, trials=20)
    for failed in (6, 12):
        with pytest.raises(hptune.HptuneError, match="6 trials in a row failed alike"):
            hptune.run(file, progress=False)
        assert hptune.load(file).counts.failed == failed


@pytest.mark.parametrize("failing_share", [0.1, 0.3, 0.5])
def test_a_space_that_fails_in_part_is_seldom_taken_for_a_broken_study(failing_share):
    def is_stopped(generator):
        history = History(Goals((Metric("score", "maximize"),)))
        watch = FailureWatch(history)
        for number in range(100):
            if number and generator.random() < failing_share:
                history.trials[number] = TrialRecord("", number, State.FAILED, {}, {}, reason="out of memory")
                if watch.reason_to_stop(history.trials[number]):
                    return True
            else:
                history.trials[number] = TrialRecord("", number, State.COMPLETE, {}, {}, value=1.0)
                watch.reset()
        return False

    assert sum(is_stopped(random.Random(seed)) for seed in range(100)) <= 3
