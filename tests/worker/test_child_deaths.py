"""The training child dies outside a trial: while it screens, scores or writes a model."""

import os
import signal
from pathlib import Path

import pytest

import hptune
from hptune.core.protocols import RunConfig
from hptune.worker.child_process import Child
from hptune.worker.messages import Inspect, Open, SaveUntuned, Score, Screen
from tests import tiny
from tests.transports import forked_transport

pytestmark = pytest.mark.slow


@pytest.fixture
def kill_at(monkeypatch):
    """Kills the child as it is sent a request that matches. Returns the list of those requests."""

    def kill_at(matches):
        killed = []

        def transport(log):
            child = forked_transport(log)
            send = child.connection.send

            def kill_and_send(request):
                if matches(request, killed):
                    killed.append(request)
                    os.kill(child.process.pid, signal.SIGKILL)
                send(request)

            child.connection.send = kill_and_send
            return child

        monkeypatch.setattr(Child, "default_transport", transport)
        return killed

    return kill_at


def auto_study(trials):
    values = tiny.study("auto", "classes", task="classification")
    models = [f"./{tiny.encoder(Path(name), seed=seed)}" for seed, name in enumerate("ab")]
    return values | {"params": {"model": "auto", "epochs": 1}, "search": {"trials": trials, "models": models}}


def screens_b(request):
    return isinstance(request, Screen) and request.config.settings["model"] == "./b"


def test_one_death_at_each_kind_of_request_loses_nothing(kill_at):
    def kind(request):
        if isinstance(request, Open):
            return "reopen" if request.study.screening else None
        if isinstance(request, Score):
            return request.split, bool(request.stored)
        return "screen" if screens_b(request) else "inspect" if isinstance(request, Inspect) else None

    killed = kill_at(lambda request, killed: kind(request) not in {None, *map(kind, killed)})
    result = hptune.run(tiny.save(auto_study(trials=3)), progress=False)
    assert set(map(kind, killed)) == {
        "screen",
        "reopen",
        "inspect",
        ("validation", False),
        ("test", True),
        ("test", False),
    }
    assert {entry["model"] for entry in result.screening["models"]} == {"./a", "./b"}
    verdict = result.verdict
    for scores in (verdict["best"], verdict["untuned"], *verdict["baselines"].values()):
        assert None not in scores.values()
    assert result.skipped == []


def test_a_candidate_that_always_kills_the_child_is_named_by_status(kill_at):
    kill_at(lambda request, _: screens_b(request))
    tiny.invoke("run", file := tiny.save(auto_study(trials=1)))
    assert "./b was not screened: the training process was killed" in tiny.invoke("status", file).stdout


def test_a_score_that_one_run_cannot_take_is_taken_and_compared_by_the_next(kill_at, tiny_model):
    values = tiny.study(
        tiny_model, "classes", {"lr": {"choices": [1e-7, 0.02], "default": 1e-7}}, task="classification"
    )
    file = tiny.save(values | {"search": {"trials": 2, "pruner": "none"}})
    kill_at(lambda request, _: isinstance(request, Score) and request.stored and request.config.number == 0)
    first = hptune.run(file, progress=False)
    assert (first.best.number, first.verdict["defaults"]["test"]) == (1, None)
    assert first.verdict["intervals"]["majority"]
    assert "No test score for trial 0: the training process was killed" in tiny.invoke("status", file).stdout

    kill_at(lambda *_: False)
    second = hptune.run(file, progress=False)
    gain = second.verdict["best"]["test"] - second.verdict["defaults"]["test"]
    assert second.verdict["intervals"]["defaults"]["difference"] == pytest.approx(gain)
    assert (second.skipped, second.verdict["test_uses"]) == ([], 1)


def test_a_model_that_is_written_again_keeps_nothing_of_the_first_attempt(kill_at, tiny_model):
    study, data = tiny.prepare(tiny.study(tiny_model))
    (to := Path("model").absolute()).mkdir()
    kill_at(lambda request, killed: isinstance(request, SaveUntuned) and not killed and (to / "half").write_text("x"))
    with Child(study, data) as child:
        child.ask(SaveUntuned(RunConfig(study.space.defaults(), 0), to))
    assert (to / "model.safetensors").exists()
    assert not (to / "half").exists()
