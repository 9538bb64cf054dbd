import signal
import sys
from pathlib import Path

import pytest

from tests import processes, tiny

PROGRAM = """
import os, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for epoch in range(int(os.environ["HPTUNE_TRIAL_EPOCH"]), 3):
    print(epoch, end="", file=open("begun", "a"), flush=True)
    if epoch == 1 and open("begun").read().count("1") <= {deaths}:
        {death}
    pathlib.Path(os.environ["HPTUNE_TRIAL_DIRECTORY"], "weights").write_text(str(epoch))
    print("hptune saved:", epoch, flush=True)
    input()
"""
DIRECT, IN_A_SHELL = [sys.executable, "train.py"], ["sh", "-c", f"{sys.executable} train.py; exit $?", "train.py"]


def run(command, death, deaths, status=0):
    Path("train.py").write_text(PROGRAM.format(death=death, deaths=deaths))
    values = {"task": "command", "command": command, "direction": "maximize", "params": {"epochs": 3}}
    tiny.invoke("run", file := tiny.save({**values, "search": {"trials": 1}}), status=status)
    return processes.trials(file)[0], Path("begun").read_text()


@pytest.mark.parametrize(("command", "number"), [(DIRECT, signal.SIGKILL), (IN_A_SHELL, signal.SIGSEGV)])
def test_a_killed_command_is_resumed_from_its_last_epoch(command, number):
    trial, begun = run(command, f"os.kill(os.getpid(), {number:d})", deaths=2)
    assert (trial["state"], begun) == ("complete", "01112")
    assert [evaluation["metrics"]["score"] for evaluation in trial["evaluations"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("status", "begun", "reason"), [(139, "0111", "SIGSEGV, in each of 3 attempts"), (255, "01", "status 255")]
)
def test_a_command_fails_at_its_third_death_or_its_first_error(status, begun, reason):
    trial, epochs = run(DIRECT, f"sys.exit({status})", deaths=9, status=1)
    assert (trial["state"], epochs) == ("failed", begun)
    assert trial["reason"].endswith(reason)
