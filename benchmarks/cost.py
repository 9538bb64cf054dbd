"""What hptune's bookkeeping costs, with objectives that do no work.

    python -m benchmarks.cost [overhead] [objective] [growth] [scaling] [status]

It starts a PostgreSQL of its own on loopback. Run it on an idle machine.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import optuna

import hptune
from benchmarks import simulation
from hptune.storage.database import Database
from tests import processes, servers, tiny

SPACE = {
    "x": {"low": 0.0, "high": 1.0},
    "lr": {"low": 1e-5, "high": 1e-1, "log": True},
    "kind": {"choices": ["a", "b", "c"]},
}
STORAGES = dict[str, Callable[[], str]]


def run_hptune(storage: str, trials: int, code: str, epochs: int, **search: str) -> None:
    Path("train.py").write_text(code)
    study = {"task": "function", "objective": "train.py:objective", "direction": "maximize"}
    study |= {"params": {**SPACE, "epochs": epochs}, "search": {"trials": trials, **search}}
    hptune.run(study, storage=storage, progress=False)


def run_optuna(storage: str, trials: int, reports: int) -> None:
    def objective(trial: optuna.Trial) -> float:
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        trial.suggest_categorical("kind", ["a", "b", "c"])
        for step in range(1, reports + 1):
            trial.report(x, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x

    with Database(storage) as database:
        url = database.url.render_as_string(hide_password=False)
    study = optuna.create_study(storage=url, direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, trials)


def timed(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def overhead(storages: STORAGES) -> None:
    """The whole call on an empty database, with TPE and the median pruner on both sides."""
    bodies = {0: "return params['x']", 3: "yield from [params['x']] * 3"}
    for (name, new_url), trials, (reports, body) in itertools.product(storages.items(), (100, 1000), bodies.items()):
        code = f"def objective(params):\n    {body}"
        optuna_seconds, hptune_seconds = [], []
        for _ in range(3 if trials == 100 else 1):
            optuna_seconds.append(timed(run_optuna, new_url(), trials, reports))
            hptune_seconds.append(timed(run_hptune, new_url(), trials, code, reports or 1, pruner="median"))
        theirs, ours = (1000 * statistics.median(seconds) / trials for seconds in (optuna_seconds, hptune_seconds))
        times = f"Optuna {theirs:.1f} ms a trial, hptune {ours:.1f} ms, {ours / theirs:.2f}x"
        print(f"{name}, {trials} trials, {reports} reports: {times}")


OBJECTIVE = """
import optuna

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    if trial.suggest_categorical("kind", ["a", "b", "c"]) == "a":
        trial.suggest_int("depth", 1, 8)
    for step in range(REPORTS):
        trial.report(x, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x
"""


def objective(storages: STORAGES, rounds: int = 3) -> None:
    """One Optuna objective under `study.optimize` and under `task: optuna`, with Optuna's default sampler and pruner.

    Each time is that of the whole call on an empty database. hptune's includes starting its training process, in
    which the objective imports Optuna.
    """

    def under_optuna(storage: str, trials: int, code: str) -> None:
        namespace: dict = {}
        exec(code, namespace)
        with Database(storage) as database:
            url = database.url.render_as_string(hide_password=False)
        study = optuna.create_study(storage=url, direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(namespace["objective"], trials)

    def under_hptune(storage: str, trials: int, code: str) -> None:
        Path("train.py").write_text(code)
        search = {"trials": trials, "sampler": {"name": "tpe", "n_startup_trials": 10}, "pruner": "median"}
        study = {"task": "optuna", "objective": "train.py:objective", "direction": "maximize", "search": search}
        hptune.run(study, storage=storage, progress=False)

    # Neither side is to pay for this process's lazy imports.
    under_optuna(storages["SQLite"](), 11, OBJECTIVE.replace("REPORTS", "0"))
    for (name, new_url), (trials, reports) in itertools.product(storages.items(), ((100, 0), (100, 3), (5, 100))):
        code = OBJECTIVE.replace("REPORTS", str(reports))
        runs = [[timed(side, new_url(), trials, code) for side in (under_optuna, under_hptune)] for _ in range(rounds)]
        theirs, ours = (1000 * statistics.median(seconds) / trials for seconds in zip(*runs, strict=True))
        times = f"Optuna {theirs:.1f} ms a trial, hptune {ours:.1f} ms, {ours / theirs:.2f}x"
        print(f"{name}, {trials} trials, {reports} reports: {times}", flush=True)


def noisy_score(settings: dict, epoch: int) -> float:
    final = 1 - (settings["x"] - 0.3) ** 2 - (math.log10(settings["lr"]) + 3) ** 2 / 20 - (settings["kind"] != "b") / 10
    return final * (1 - 0.5**epoch) + 0.02 * math.sin(1e5 * settings["x"] * epoch)


def cpu_per_trial(storage: str, first: int, last: int) -> float:
    """The worker's CPU seconds for each of these trials, under the default sampler and pruner."""
    values = {"name": "growth", "direction": "maximize", "params": {**SPACE, "epochs": 8}, "search": {"trials": 10**6}}
    with simulation.joined(values, storage) as claims:
        epochs, clock = simulation.scores(claims, noisy_score), []
        for trials in (first, last):
            while len(claims.history.trials) < trials:
                next(epochs)
            clock.append(time.process_time())
    return (clock[1] - clock[0]) / (last - first)


def growth(storages: STORAGES) -> None:
    """Sampling, promotion and storage in a short and in a long study, over 100 trials each."""
    for name, new_url in storages.items():
        storage = new_url()
        short, long = (1000 * cpu_per_trial(storage, trials - 50, trials + 50) for trials in (200, 2000))
        print(f"{name}: {short:.0f} ms of CPU a trial at 200 trials, {long:.0f} ms at 2,000, {long / short:.2f}x")


def scaling(storages: STORAGES) -> None:
    """160 trials of five 1-second epochs, each with a checkpoint, against the 16 epochs a second of no overhead."""
    code = processes.OBJECTIVE.replace("{os.getppid()}", "{time.time_ns()}")
    file = processes.quick_study(storages["PostgreSQL"](), {"epochs": 5, "sleep": 1}, code, trials=160)
    whole = timed(tiny.cli, "run", file, "--workers", 16)
    starts = [nanoseconds / 1e9 for *_, nanoseconds in processes.epochs_begun()]
    working = max(starts) + 1 - min(starts)
    print(f"16 workers: {50 / working:.1%} of linear from the first epoch to the last ({working:.1f} s)")
    print(f"16 workers: {50 / whole:.1%} of linear for the whole command ({whole:.1f} s)")


def status(storages: STORAGES) -> None:
    code = "def objective(params):\n    return params['x']"
    file, urls = (
        processes.quick_study(code=code, sampler="random"),
        {name: new_url() for name, new_url in storages.items()},
    )
    for trials in (10, 10_000):
        with processes.Starter() as start:
            runs = [start("run", file, "--storage", url, "--set", f"search.trials={trials}") for url in urls.values()]
            for run in runs:
                run.ends(seconds=3600)
        for name, url in urls.items():
            seconds = statistics.median(timed(tiny.cli, "status", "study", "--storage", url) for _ in range(3))
            print(f"{name}, {trials} trials: `hptune status` takes {seconds:.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, objective, growth, scaling, status)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = [parts[name] for name in parser.parse_args().parts or parts]
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, servers.Postgres() as server:
        os.chdir(folder)
        for part in chosen:
            part({"SQLite": lambda: f"sqlite:///{folder}/{uuid.uuid4().hex}.db", "PostgreSQL": server.new_database})


if __name__ == "__main__":
    main()
