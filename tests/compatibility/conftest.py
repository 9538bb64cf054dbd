import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.compatibility import recorded


def _enter_project(release, tmp_path, monkeypatch):
    """Works in a copy of the project that a release wrote, and gives its outputs as if it had run there."""
    project = shutil.copytree(recorded.folder(release) / "project", tmp_path / "moved-project")
    monkeypatch.chdir(project)
    monkeypatch.setenv("EPOCH_LOG", str(project / "epochs.log"))
    # The stored command begins with `python`.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    outputs = recorded.load(release, "outputs")
    for name, value in outputs.get("environment", {}).items():
        monkeypatch.setenv(name, value)
    assert not Path(outputs["folder"]).exists(), "the original must be gone, or its files could stand in for the copy's"
    return json.loads(json.dumps(outputs).replace(outputs["folder"], str(project)))


@pytest.fixture
def release_1(tmp_path, monkeypatch):
    return _enter_project(1, tmp_path, monkeypatch)


@pytest.fixture
def release_2(tmp_path, monkeypatch):
    return _enter_project(2, tmp_path, monkeypatch)
