"""What the recorders share. They run with an earlier release on PYTHONPATH, so `tests.tiny` is that release's too."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from interface import describe_interface, required_inputs

from tests import tiny

OBJECTIVES = """import os
import time


def train_epoch(weight, x, number, epoch):
    with open(os.environ["EPOCH_LOG"], "a") as log:  # noqa: PTH123
        print(number, epoch, file=log)
    while os.environ.get("HOLD_AT") == f"{number} {epoch}":
        time.sleep(0.02)
    return weight + x / (epoch + 1)


def with_state(params, trial):
    for epoch in range(trial.epoch, params["epochs"]):
        trial.state["weight"] = train_epoch(trial.state.get("weight", 0.0), params["x"], trial.number, epoch)
        yield trial.state["weight"]


def with_files(params, trial):
    file = trial.directory / "weight.txt"
    for epoch in range(trial.epoch, params["epochs"]):
        weight = train_epoch(float(file.read_text()) if epoch else 0.0, params["x"], trial.number, epoch)
        file.write_text(str(weight))
        yield weight


def with_two_metrics(params, trial):
    return {"score": params["x"] + trial.seed * params["x"] ** 2 / 100, "cost": params["x"] ** 2}
"""

PROGRAM = """import json
import os
import sys
from pathlib import Path

from objectives import train_epoch

params = json.loads(os.environ["HPTUNE_PARAMS"])
file = Path(os.environ["HPTUNE_TRIAL_DIRECTORY"], "weight.txt")
for epoch in range(int(os.environ["HPTUNE_TRIAL_EPOCH"]), params["epochs"]):
    weight = float(file.read_text()) if epoch else 0.0
    weight = train_epoch(weight, params["x"], os.environ["HPTUNE_TRIAL_NUMBER"], epoch)
    file.write_text(str(weight))
    print("hptune saved:", weight, flush=True)
    sys.stdin.readline()
"""


def training_study(task, shape, params, **search):
    values = tiny.study("./model", shape, params, count=96, task=task, search=search)
    values["data"] = {split: Path(file).rename(f"{shape}-{file}").name for split, file in values["data"].items()}
    return values


def own_code_study(code, **search):
    keys = {"task": "command", "command": code} if isinstance(code, list) else {"task": "function", "objective": code}
    params = {"epochs": 4, "x": {"low": 0.1, "high": 1.0}}
    return {**keys, "direction": "maximize", "params": params, "search": {"trials": 2, "pruner": "none", **search}}


def cli_json(*arguments):
    return json.loads(tiny.cli(*arguments, "--json").stdout)


def interrupt_own_code(name, hold_at):
    """Leaves a trial paused, and returns the study's status while that trial ran."""
    log = Path(f"scratch/{name}.log").absolute()
    log.touch()
    environment = {**os.environ, "EPOCH_LOG": str(log), "HOLD_AT": hold_at}
    with subprocess.Popen([*tiny.HPTUNE, "run", f"{name}.yaml"], env=environment) as worker:
        while hold_at not in log.read_text().splitlines():
            assert worker.poll() is None
            time.sleep(0.05)
        status = cli_json("status", f"{name}.yaml")
        worker.terminate()
    return status


def record(release, write_project):
    """`write_project` fills the current folder, and returns the contents of each JSON file to keep next to it."""
    destination = Path(__file__).absolute().with_name(f"release_{release}")
    # The database stores absolute paths, so the project is written where they say nothing about this machine.
    project = Path(f"/tmp/hptune-release-{release}")
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (project / "scratch").mkdir(parents=True)
    os.chdir(project)
    recorded = {"interface": {"facts": describe_interface(), "required": required_inputs()}, **write_project()}
    recorded["outputs"] = {"folder": str(project), **recorded["outputs"]}
    # Deleted rows, which name this host, would stay in the file's free pages.
    with closing(sqlite3.connect("runs/studies.db")) as database:
        database.execute("VACUUM")
    shutil.rmtree("scratch")
    shutil.rmtree(destination, ignore_errors=True)
    shutil.move(project, destination / "project")
    for name, contents in recorded.items():
        (destination / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")
