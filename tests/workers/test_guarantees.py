"""What a study survives, with real processes and real databases."""

import re
import shutil
import signal
import time
from pathlib import Path
from urllib.parse import quote

import optuna
import psutil
import pytest
import sqlalchemy as sql

import hptune
from hptune.api import managing
from hptune.api.target import Target
from hptune.search import presence, tables
from hptune.search.database import Database
from tests import processes, tiny, wandb_files
from tests.processes import alive, epochs_begun, expected_curve, hold, quick_study, until, until_begun
from tests.servers import PASSWORD
from tests.tiny import cli

everywhere = pytest.mark.parametrize("storage", ["sqlite", "postgres", "mariadb"], indirect=True)


def trials(file):
    return managing.trials(Target.of(file))


def assert_whole(file, count, epochs=3):
    """Every trial is complete, with the unbroken run's curve, in hptune's tables and in Optuna's."""
    stored = trials(file)
    assert [(trial["number"], trial["state"]) for trial in stored] == [(number, "complete") for number in range(count)]
    assert len({trial["params"]["x"] for trial in stored}) == count
    for ours, theirs in zip(stored, hptune.load(file).study.trials, strict=True):
        curve = expected_curve(ours["params"]["x"], epochs)
        assert [each["metrics"]["score"] for each in ours["evaluations"]] == curve
        assert theirs.intermediate_values == pytest.approx(dict(enumerate(curve, 1)))
        assert (theirs.state.name, theirs.value) == ("COMPLETE", pytest.approx(curve[-1]))


@everywhere
def test_eight_workers_on_an_empty_database_make_one_study_and_spend_the_budget_exactly(storage, start):
    file = quick_study(storage, {"sleep": 0.1}, trials=30)
    for worker in [start("run", file) for _ in range(8)]:
        worker.ends()
    assert [study["name"] for study in managing.studies(storage)] == ["study"]
    assert_whole(file, 30)
    assert len(epochs_begun()) == 90
    assert len({pid for *_, pid in epochs_begun()}) > 1
    for budget in (30, 32):
        hptune.run(file, set={"search.trials": budget}, progress=False)
        assert_whole(file, budget)


def test_a_budget_of_epochs_holds_across_workers_and_restarts(storage):
    file = quick_study(storage, {"sleep": 0.1}, total_epochs=20)
    for workers in (3, 1):
        hptune.run(file, workers=workers, progress=False)
        assert_whole(file, 6)
        assert len(epochs_begun()) == 18


def test_the_time_limit_is_the_studys_and_counts_only_active_time(storage):
    file = quick_study(storage, {"sleep": 0.1}, timeout="3s")
    first = hptune.run(file, workers=2, progress=False)
    assert first.spent.seconds >= 3
    assert first.counts.running == first.counts.paused == 0
    assert hptune.run(file, progress=False).counts == first.counts
    time.sleep(3)
    longer = hptune.run(file, set={"search.timeout": first.spent.seconds + 2.5}, progress=False)
    assert longer.counts.complete > first.counts.complete


def test_a_time_limit_that_cuts_the_first_trial_keeps_its_work():
    file, held = quick_study(trials=1, timeout="2s"), hold(0, 2)
    assert "Raise search.timeout" in cli("run", file, status=1).stderr
    held.unlink()
    hptune.run(file, set={"search.timeout": "1h"}, progress=False)
    assert [epoch for _, epoch, _ in epochs_begun()] == [0, 1, 2, 2]


@everywhere
def test_after_sigkill_a_rerun_continues_the_same_trial_without_waiting_for_the_lease(storage, start):
    file, held = quick_study(storage, trials=3, lease="1h"), hold(1, 2)
    worker = start("run", file)
    until_begun(1, 2)
    family = worker.children(recursive=True)
    worker.kill()
    until(lambda: not alive(family))
    assert hptune.load(file).counts == {"complete": 1, "pruned": 0, "failed": 0, "running": 0, "paused": 1}
    held.unlink()
    assert "trial 1 continues after epoch 2" in start("run", file).ends()
    assert_whole(file, 3)
    assert [epoch for trial, epoch, _ in epochs_begun() if trial == 1] == [0, 1, 2, 2]


def test_a_worker_with_nothing_to_do_stays_to_take_over_from_one_that_dies(storage, start):
    file, held = quick_study(storage, trials=1), hold(0, 1)
    first = start("run", file)
    until_begun(0, 1)
    second = start("run", file)
    until(lambda: "Waiting for the other workers" in second.output)
    assert {worker["pid"]: worker["trial"] for worker in hptune.load(file).workers} == {first.pid: 0, second.pid: None}
    first.kill()
    held.unlink()
    second.ends()
    assert_whole(file, 1)


@pytest.mark.parametrize(
    ("storage", "number"), [("sqlite", signal.SIGKILL), ("postgres", signal.SIGTERM)], indirect=["storage"]
)
def test_an_interrupted_training_continues_to_the_unbroken_curve(storage, number, start, tiny_model):
    Path("mine.py").write_text(
        "import time\nfrom sentence_transformers.sentence_transformer.losses import CoSENTLoss\n"
        "class Slow(CoSENTLoss):\n    def forward(self, *batch):\n"
        "        with open('steps.txt', 'a') as file: file.write('.')\n"
        "        time.sleep(0.15)\n        return super().forward(*batch)\n"
    )
    values = tiny.study(
        tiny_model, params={"epochs": 3, "loss": "mine.py:Slow"}, storage=storage, tracking={"wandb": True}
    )
    unbroken = list(tiny.training(values).events())
    Path("steps.txt").unlink()
    file = tiny.save(values)
    worker = start("run", file)
    until(lambda: Path("steps.txt").exists() and len(Path("steps.txt").read_text()) >= 8)
    family = worker.children(recursive=True)
    worker.send_signal(number)
    worker.ends(-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not alive(family))
    assert "trial 0 continues" in start("run", file).ends()
    assert [each["metrics"] for each in trials(file)[0]["evaluations"]] == [
        e.metrics for e in unbroken if hasattr(e, "metrics")
    ]
    # SIGTERM checkpoints at the next step, so no step is done twice.
    assert (len(Path("steps.txt").read_text()) == 18) == (number == signal.SIGTERM)
    (run,) = wandb_files.runs("runs")
    assert [row["train/loss"] for row in run.history if "train/loss" in row] == [
        e.loss for e in unbroken if hasattr(e, "loss")
    ]


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_releases_the_trial_and_leaves_no_process(storage, start, number, workers):
    file, held = quick_study(storage, trials=1), hold(0, 2)
    worker = start("run", file, "--workers", workers)
    until_begun(0, 2)
    family = worker.children(recursive=True)
    worker.send_signal(number)
    assert "Run the study again" in worker.ends(128 + number, seconds=30)
    until(lambda: not alive(family), seconds=5)
    result = hptune.load(file)
    assert (result.counts.paused, result.workers, result.study.trials[0].state.name) == (1, [], "WAITING")
    held.unlink()
    hptune.run(file, progress=False)
    assert_whole(file, 1)
    assert len(epochs_begun()) == 4


def test_a_second_ctrl_c_does_not_wait_for_the_release(start):
    file = quick_study(trials=1)
    hold(0, 1)
    worker = start("run", file)
    until_begun(0, 1)
    family = worker.children(recursive=True)

    def while_locked(tx):
        worker.send_signal(signal.SIGINT)
        time.sleep(0.5)
        worker.send_signal(signal.SIGINT)
        return worker.ends(130)

    with Target.of(file).database() as database:
        assert "Stopped by" not in database.write(while_locked)
    until(lambda: not alive(family), seconds=5)


def freeze_outside_a_transaction(worker, file):
    with Target.of(file).database() as database:

        def freeze(tx):
            tx.execute(tables.studies.select().with_for_update())
            worker.suspend()
            until(lambda: worker.status() == psutil.STATUS_STOPPED)

        database.write(freeze)


@everywhere
def test_a_worker_that_wakes_after_losing_its_lease_writes_nothing_and_takes_other_work(storage, start):
    # The sleeper's last score is poisoned, so that any write of it would show.
    code = processes.OBJECTIVE.replace(
        "yield weight", "yield 99 if (home / f'poison-{os.getppid()}').exists() else weight"
    )
    file, first, second = quick_study(storage, code=code, trials=3, lease="2s"), hold(0, 1), hold(0, 2)
    sleeper = start("run", file)
    until_begun(0, 1)
    freeze_outside_a_transaction(sleeper, file)
    poison = Path(f"poison-{sleeper.pid}")
    poison.touch()
    first.unlink()
    until(lambda: hptune.load(file).counts.paused)
    other = start("run", file)
    assert until_begun(0, 2) == other.pid
    poison.unlink()
    sleeper.resume()
    assert until_begun(2, 2) == sleeper.pid
    second.unlink()
    assert "Trial 0 is no longer this worker's" in sleeper.ends()
    other.ends()
    assert_whole(file, 3)


@pytest.mark.parametrize(("server", "seconds"), [("postgres", 30), ("mariadb", 1)])
def test_an_outage_loses_no_result_and_repeats_no_work(request, start, server, seconds):
    server = request.getfixturevalue(server)
    file, holds = quick_study(server.new_database(), trials=4, lease="8s"), [hold(0, 2), hold(1, 1)]
    workers = [start("run", file) for _ in range(2)]
    until_begun(0, 2), until_begun(1, 1)
    server.stop()
    try:
        for held in holds:
            held.unlink()
        time.sleep(seconds)
    finally:
        server.start()
    for worker in workers:
        worker.ends()
    assert_whole(file, 4)
    assert len(epochs_begun()) == 12


def test_a_long_lock_on_sqlite_is_waited_out(start):
    file, held = quick_study(trials=2, lease="1s"), hold(0, 1)
    worker = start("run", file)
    until_begun(0, 1)
    with Target.of(file).database() as database:
        database.write(lambda tx: (held.unlink(), time.sleep(4)))
    worker.ends()
    assert_whole(file, 2)


def test_a_write_whose_answer_was_lost_counts_once(storage, monkeypatch):
    write = Database.write
    monkeypatch.setattr(
        Database, "write", lambda self, work: (self.exists() and write(self, work), write(self, work))[1]
    )
    file = quick_study(storage, trials=3)
    hptune.run(file, progress=False)
    assert_whole(file, 3)
    assert len(epochs_begun()) == 9


RECKLESS = """
import ctypes, os, signal, time

def objective(params, trial):
    with open("attempts.txt", "a") as file:
        print(params["fault"], file=file)
    if params["fault"] == "hang":
        ctypes.PyDLL(None).sleep(600)
    if params["fault"] == "segfault":
        ctypes.string_at(0)
    if params["fault"] == "memory" or (params["fault"] == "once" and open("attempts.txt").read().count("once") == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if params["fault"] == "worker":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    return 1.0
"""


def test_a_trial_that_hangs_or_crashes_costs_only_itself(storage):
    faults = {"x": 1, "fault": {"choices": ["hang", "segfault", "memory", "once", "none"]}}
    file = quick_study(storage, faults, RECKLESS, trial_timeout="3s")
    hptune.run(file, progress=False)
    reasons = {trial["params"]["fault"]: trial["reason"] for trial in trials(file)}
    assert reasons["none"] is reasons["once"] is None
    assert "timed out" in reasons["hang"]
    assert "SIGSEGV, in each of 3 attempts" in reasons["segfault"]
    assert "ran out of memory" in reasons["memory"]
    attempts = Path("attempts.txt").read_text().split()
    assert [attempts.count(fault) for fault in faults["fault"]["choices"]] == [1, 3, 3, 2, 1]


def test_a_trial_that_takes_its_workers_down_is_given_up(start):
    file = quick_study(None, {"x": 1, "fault": {"choices": ["worker", "none"], "default": "worker"}}, RECKLESS)
    for _ in range(5):
        start("run", file).ends(-signal.SIGKILL)
    start("run", file).ends()
    assert [trial["reason"] for trial in trials(file)] == ["5 workers in a row died while running it", None]


def test_a_torn_checkpoint_restarts_its_trial_and_says_so(storage, start):
    file, held = quick_study(storage, trials=2), hold(1, 2)
    worker = start("run", file)
    until_begun(1, 2)
    worker.terminate()
    worker.ends(143)
    (torn,) = Path("runs").glob("study/*/trial-1/*/after-2")
    torn.write_text("0.")
    held.unlink()
    assert re.search("Trial 1 starts over, because .* is damaged: after-2", cli("run", file).stderr)
    assert_whole(file, 2)


def test_a_full_disk_stops_the_worker_and_damages_nothing(storage):
    # hptune copies the trial's files to its output, and from then on every such copy finds the disk full.
    fill = "import shutil\n    if trial.number == 1 and (home / 'full').exists():\n"
    fill += "        shutil.copyfile = lambda source, *_, **__: open('/dev/full', 'wb', 0).write(b'x')\n"
    fill += "    weight = trial.state"
    file = quick_study(storage, code=processes.OBJECTIVE.replace("weight = trial.state.get", f"{fill}.get"), trials=3)
    Path("full").touch()
    message = cli("run", file, status=1).stderr
    assert "No space left on device" in message
    assert "Everything saved before is intact" in message
    result = hptune.load(file)
    assert (result.counts.complete, result.counts.paused, result.counts.failed) == (1, 1, 0)
    assert Path(result.best.model, "after-3").read_text() == str(result.best.value)
    assert not list(Path("runs").glob("study/*/trial-1/*"))
    Path("full").unlink()
    hptune.run(file, progress=False)
    assert_whole(file, 3)


def test_a_worker_whose_settings_differ_is_refused_and_a_foreign_study_left_alone(storage):
    file = quick_study(storage, trials=1)
    hptune.run(file, progress=False)
    assert "params.epochs was 3 and is now 4" in cli("run", file, "--set", "params.epochs=4", status=2).stderr
    with Database(storage) as database:
        foreign = optuna.create_study(study_name="theirs", storage=database.storage())
    for command in (["run", "--fresh"], ["delete", "--yes"]):
        assert "did not create" in cli(*command, file, "--set", "name=theirs", status=2).stderr
    assert (foreign.trials, foreign.user_attrs) == ([], {})


def test_sqlite_is_refused_for_several_hosts():
    file = quick_study(trials=1)
    hptune.run(file, progress=False)
    target = Target.of(file)
    with target.database() as database:
        study = target.record(database).id
        database.write(lambda tx: presence.renew(tx, presence.Worker("a", "far", "far", 1, 0), study, 60, None))
    with pytest.raises(hptune.InputError, match="in use from far"):
        hptune.run(file, progress=False)


def test_the_password_appears_nowhere(postgres, start):
    storage = postgres.new_database()
    code = processes.OBJECTIVE.replace(
        "    weight = trial.state.get",
        "    print(params, os.environ)\n    assert trial.number, params\n    weight = trial.state.get",
    )
    written = storage.replace(PASSWORD, "${DB_PASSWORD}")
    file = quick_study(written, {"database": written}, code, keys={"tracking": {"wandb": True}}, trials=3)
    held, environment = hold(1, 1), {"DB_PASSWORD": PASSWORD}
    worker = start("run", file, "--workers", 2, "--storage", storage, env=environment)
    until_begun(1, 1)
    seen = [str(child.cmdline()) for child in worker.children(recursive=True)]
    held.unlink()
    seen.append(worker.ends())
    commands = [["submit", file], ["trials", file, "--json"], ["check", file], ["export", file, "--to", "out"]]
    seen += [each.ends() for each in [start(*command, env=environment) for command in commands]]
    for wrong in (storage.replace("tuner", "nobody"), storage.replace("://", ":/"), f"{storage}x"):
        process = start("status", "study", "--storage", wrong)
        assert process.wait(60) in (1, 2)
        seen.append(process.output)
    with Database(storage) as database:
        names = database.read(lambda tx: sql.inspect(tx.connection).get_table_names())
        rows = str(
            database.read(lambda tx: [list(map(tuple, tx.execute(sql.text(f"SELECT * FROM {n}")))) for n in names])
        )
    assert "${DB_PASSWORD}" in rows
    assert len(wandb_files.runs("runs")) == 3
    seen += [rows, *(path.read_bytes().decode("latin-1") for path in Path().rglob("*") if path.is_file())]
    assert [text[:300] for text in seen if PASSWORD in text or quote(PASSWORD, safe="") in text] == []


def test_retry_failed_runs_failed_settings_again_on_top_of_the_budget():
    code = "import os\ndef objective(params):\n    assert params['x'] != 2 or os.path.exists('mended')\n"
    code += "    return params['x']"
    file = quick_study(None, {"x": {"choices": [1, 2]}}, code, trials=2)
    assert hptune.run(file, progress=False).best.value == 1
    Path("mended").touch()
    for _ in range(2):
        result = hptune.run(file, retry_failed=True, progress=False)
        assert (result.best.value, result.counts.complete, result.counts.failed) == (2, 2, 1)


def test_quick_failures_beside_a_slow_success_do_not_stop_the_study():
    code = "import time\ndef objective(params, trial):\n    assert trial.number == 0\n"
    code += "    while not time.sleep(0.05) and len(list(HOME.glob('runs/*/*/trial-*'))) < 6: pass\n    return 1"
    file = quick_study(code=f"from pathlib import Path\nHOME = Path()\n{code}", trials=8)
    assert hptune.run(file, workers=2, progress=False).best.number == 0


def paused_in_its_last_epoch(start, **options):
    file, held = quick_study(trials=1, **options), hold(0, 2)
    worker = start("run", file)
    until_begun(0, 2)
    worker.terminate()
    worker.ends(143)
    held.unlink()
    return file


def test_an_output_that_cannot_be_read_for_now_costs_nothing(start):
    file = paused_in_its_last_epoch(start)
    (manifest,) = Path("runs").rglob("hptune-manifest.json")
    manifest.rename("aside")
    manifest.mkdir()
    assert "Nothing is lost" in cli("run", file, status=1).stderr
    manifest.rmdir()
    Path("aside").rename(manifest)
    hptune.run(file, progress=False)
    assert_whole(file, 1)
    assert len(epochs_begun()) == 4


def test_a_trial_whose_best_model_is_gone_starts_over(start):
    file = paused_in_its_last_epoch(start, params={"x": -1})
    shutil.rmtree(next(Path("runs").rglob("epoch-1-*")))
    assert Path(hptune.run(file, progress=False).best.model, "after-1").exists()


def test_lost_work_does_not_count_towards_the_trial_timeout():
    code = "import os, time\ndef objective(params):\n    time.sleep(2)\n    if not os.path.exists('crashed'):\n"
    code += "        open('crashed', 'w')\n        os._exit(1)\n    return 1"
    assert hptune.run(quick_study(code=code, trials=1, trial_timeout="3.8s"), progress=False).best.value == 1


@pytest.mark.parametrize("storage", ["postgres", "mariadb"], indirect=True)
def test_a_signal_ends_a_worker_that_waits_for_a_lock(storage, start):
    file, held = quick_study(storage, trials=1), hold(0, 1)
    worker = start("run", file)
    until_begun(0, 1)

    def while_locked(tx):
        tx.execute(tables.trials.select().with_for_update())
        held.unlink()
        time.sleep(0.5)
        worker.terminate()
        worker.ends(143, seconds=30)

    with Database(storage) as database:
        database.write(while_locked)


def test_a_worker_that_wakes_drops_a_lost_trial_without_waiting_for_its_next_report(start):
    code = "import os, time\ndef objective(params):\n    if not os.path.exists('begun'):\n"
    code += "        open('begun', 'w')\n        time.sleep(600)\n    return 1"
    file = quick_study(code=code, trials=1, lease="1s")
    sleeper = start("run", file)
    until(Path("begun").exists)
    freeze_outside_a_transaction(sleeper, file)
    start("run", file).ends()
    sleeper.resume()
    assert "no longer this worker's" in sleeper.ends(seconds=60)


@pytest.mark.parametrize("command", [["dashboard"], ["worker"], ["run", "study.yaml"]])
def test_a_url_in_the_wrong_place_is_not_repeated(command):
    assert (
        cli(*command, "postgresql://u:hunter22@127.0.0.1/db", status=2).stderr
        == "A database's URL goes after --storage.\n"
    )
