"""What depends on time, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from benchmarks.simulation import NoFiles
from hptune.core.errors import TrialFailed
from hptune.core.events import Evaluation
from hptune.storage.trial_writer import TrialWriter
from hptune.tracking.observer import TrialStart
from hptune.tracking.progress import Progress
from hptune.worker.child_training import ChildTraining
from hptune.worker.heartbeat import Heartbeat
from tests.curves import study


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_worker_that_was_away_waits_a_lease_before_it_takes_over_trials(join):
    claims, clock = join(study(lease="100s")), Clock()
    heartbeat, trusted = Heartbeat(claims, clock), []
    for clock.now in (10, 200, 250, 301):
        heartbeat.beat()
        trusted.append(claims.trusts_clock())
    assert trusted == [True, False, False, True]


def test_the_time_that_a_worker_was_frozen_does_not_count_against_its_trial(join):
    claims, clock, waits = join(study()), Clock(), [3600, 0.5, 0.5, 0.5, 0.5]

    def receive():
        clock.now += waits.pop(0)

    child = SimpleNamespace(start=lambda: None, send=lambda _: None, kill=lambda: None, receive=receive, busy=True)
    with pytest.raises(TrialFailed, match="timed out"):
        next(ChildTraining(child, time_limit=2, clock=clock)(TrialWriter(claims, claims.claim(), NoFiles())))
    assert len(waits) == 1


@pytest.mark.parametrize(("steps_are_epochs", "lines"), [(True, 8), (False, 2)])
def test_an_objectives_reports_are_shown_once_a_second(steps_are_epochs, lines, capsys):
    with Progress(live=False, clock=(clock := Clock())) as display:
        display.metric = "score"
        display.trial_started(TrialStart(0, {}, {}, {}, steps_are_epochs=steps_are_epochs))
        for step in range(8):
            clock.now = step / 4
            display.evaluation(Evaluation(step, step, {"score": 1.0}))
    assert capsys.readouterr().err.count("score") == lines
