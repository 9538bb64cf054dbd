"""What an export or a report leaves on the disk."""

import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import hptune
from hptune.api.export import export
from hptune.api.report import report
from hptune.storage import tables
from hptune.storage.staging import staged
from hptune.study.open import Target
from tests import tiny
from tests.processes import quick_study

OBJECTIVE = """
def objective(params, trial):
    trial.state["token"] = "hunter22"
    (trial.directory / "weights").write_text("1 2 3")
    yield from [0.9, 0.1][trial.epoch :]
"""

KILLED_WHILE_WRITING = """
import os, sys
from pathlib import Path
from hptune.storage.staging import staged

with staged(Path("out/best")) as folder, staged(Path("out/report.html")) as file:
    folder.mkdir()
    (folder / "torn").write_text("half")
    file.write_text("half")
    os.kill(os.getpid(), 9)
"""

KILLS_ITS_CALLER = """
import os, subprocess, time

def work():
    subprocess.Popen("sleep 120; echo survived", shell=True, start_new_session=True)
    os.kill(os.getppid(), 9)
    time.sleep(120)
    print("survived")
"""


def test_an_export_holds_no_state_and_clears_what_a_killed_one_left():
    file = quick_study(code=OBJECTIVE, trials=1)
    model = Path(hptune.run(file, progress=False).best.model)
    assert "hunter22" in (model / "hptune-state.json").read_text()

    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING], timeout=120).returncode == -signal.SIGKILL
    assert sorted(path.name for path in Path("out").iterdir()) == ["best.hptune-partial", "report.html.hptune-partial"]

    target = Target.of(file)
    assert export(target, Path("out/best")).notes == []
    report(target, Path("out/report.html"), file)
    assert sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*")) == [
        "best",
        "best/README.md",
        "best/study.yaml",
        "best/weights",
        "report.html",
    ]
    assert not any("hunter22" in path.read_text() for path in Path("out").rglob("*") if path.is_file())

    note = "These files were saved after the last epoch, which may not be the best one."
    mixed = "These files are from the last epoch, and the rest from the best one: model.pt, last-epoch."
    last, both = {"kept_files": "last"}, {"kept_files": "both", "last_files": ["model.pt", "last-epoch"]}
    for case, (facts, expected) in enumerate([(last, note), (both, mixed)]):
        change = tables.trials.update().values(facts=facts)
        with target.database() as database:
            database.write(lambda tx, change=change: tx.execute(change))
        assert export(target, Path(f"export-{case}")).notes == [expected]
        assert expected[:40] in Path(f"export-{case}/README.md").read_text()


def test_a_second_writer_leaves_the_first_alone():
    with staged(Path("best")) as file:
        file.write_text("first")
        with pytest.raises(hptune.HptuneError, match="Another process is writing"), staged(Path("best")):
            pass
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("best", "first")]


def test_a_failed_write_leaves_nothing():
    with pytest.raises(KeyboardInterrupt), staged(Path("best")) as folder:
        (folder / "weights").mkdir(parents=True)
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_result(monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=PermissionError))
    Path("out-2.csv").write_text("older")
    with pytest.raises(hptune.HptuneError, match=r"is in out-3\.csv"), staged(Path("out.csv")) as file:
        file.write_text("result")
        Path("out.csv").write_text("precious")
    files = {path.name: path.read_text() for path in Path().iterdir()}
    assert files == {"out.csv": "precious", "out-2.csv": "older", "out-3.csv": "result"}


def test_a_folder_that_fills_meanwhile_is_kept_and_so_is_the_result():
    Path("best").mkdir()
    with pytest.raises(hptune.HptuneError, match="is in best-2"), staged(Path("best")) as folder:
        (folder / "result").mkdir(parents=True)
        Path("best/precious").touch()
    assert sorted(map(str, Path().glob("*/*"))) == ["best-2/result", "best/precious"]


@pytest.mark.slow
def test_a_helper_process_and_what_it_started_end_with_a_killed_command():
    Path("helper.py").write_text(KILLS_ITS_CALLER)
    call = "import helper; from hptune.core.isolation import call_in_new_process as call; call('x', helper.work)"
    # The output stays open while any of the processes lives.
    done = subprocess.run([sys.executable, "-c", call], capture_output=True, timeout=300)
    assert done.returncode == -signal.SIGKILL
    assert b"survived" not in done.stderr


@pytest.mark.slow
def test_a_full_disk_is_one_sentence_and_leaves_nothing():
    file = quick_study(code=OBJECTIVE, trials=1)
    hptune.run(file, progress=False)

    def run(*arguments, **options):
        no_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
        done = subprocess.run(
            [*tiny.HPTUNE, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=no_room, **options
        )
        assert done.returncode == 1 and done.stderr.count("\n") == 1 and "[" not in done.stderr, done.stderr
        return done.stderr

    with Path("status.txt").open("w") as output:
        assert "The disk is full" in run("status", file, stdout=output)
    assert "cannot write the export" in run("export", file, "--to", "best")
    assert "temporary files" in run("train", file)
    assert not list(Path().glob("best*"))
