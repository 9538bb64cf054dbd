import shutil
import sys
from pathlib import Path

import hptune
from tests import tiny
from tests.compatibility import recorded


def submit(*include, **keys):
    """The files that the workers get, and what `submit` said."""
    values = {"task": "command", "command": [sys.executable], "direction": "maximize", "include": include}
    said = tiny.invoke("submit", tiny.save(values | keys)).stderr
    (bundle,) = Path(keys.get("output", "runs/study")).glob("*/files/bundle-*")
    files = {path.relative_to(bundle).as_posix() for path in bundle.rglob("*") if path.is_file()}
    return files - {"hptune-manifest.json"}, said


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("x")
    return set(names)


def test_include_takes_the_users_files_whatever_their_folders_are_called():
    ours = write(
        "assets/runs/bm25.txt",
        "runs/0123456789ab/notes.txt",
        "runs/first/tensorboard/events",
        "node_modules/left-pad/index.js",
        "copied-model/hptune-manifest.json",
        "labels.db",
    )
    # Real output of other studies, next to the user's own files.
    shutil.copytree(recorded.folder(2) / "project/runs", "runs", dirs_exist_ok=True)
    write("runs/study/wandb/debug.log", "runs/study/train-20260101-120000/model-1/hptune-manifest.json")
    assert submit(".", storage="queue.db", output="out")[0] == ours


def test_what_a_listed_folder_loses_is_named_and_can_be_listed_itself():
    write("assets/a.txt", "assets/.env", "assets/.vocabulary/words.txt", "assets/env/pyvenv.cfg", "elsewhere/b.txt")
    Path("assets/linked").symlink_to("../elsewhere")
    files, said = submit("assets", "assets/.vocabulary", "study.yaml")
    assert files == {"assets/a.txt", "assets/.vocabulary/words.txt"}
    assert "Not sent to the workers: assets/.env, assets/env, assets/linked, study.yaml." in " ".join(said.split())


def test_a_package_named_runs_goes_with_the_code_that_imports_it():
    write("runs/scoring.py", "train.py")
    assert submit(command=[sys.executable, "train.py"])[0] == {"runs/scoring.py", "train.py"}
    assert hptune.load("study").queued
