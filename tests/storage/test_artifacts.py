import errno
import json
from pathlib import Path

import pytest

from hptune import HptuneError
from hptune.core.errors import CannotWrite, Damaged
from hptune.core.files import MANIFEST
from hptune.storage.artifacts import ArtifactStore


def stored(root):
    store = ArtifactStore((root,))
    with store.writing("trial-0/model") as folder:
        (folder / "inner").mkdir()
        (folder / "inner" / "weights").write_bytes(b"12345")
    return store


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_a_folder_reads_back_and_is_removed(tmp_path, scheme):
    store = stored(f"{scheme}{tmp_path}")
    with store.reading("trial-0/model") as folder:
        assert (folder / "inner" / "weights").read_bytes() == b"12345"
    assert store.children("trial-0") == ["trial-0/model"]
    store.remove("trial-0/model")
    with pytest.raises(Damaged), store.reading("trial-0/model"):
        pass


def test_a_failed_write_leaves_nothing_and_says_why(tmp_path):
    store = stored(str(tmp_path))
    with pytest.raises(CannotWrite, match="No space left"), store.writing("trial-0/next") as folder:
        (folder / "half").write_text("x")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert store.children("trial-0") == ["trial-0/model"]


def test_changed_bytes_are_noticed(tmp_path):
    store = stored(str(tmp_path))
    Path("trial-0/model/inner/weights").write_bytes(b"12346")
    with pytest.raises(Damaged, match="inner/weights"), store.reading("trial-0/model"):
        pass


def test_a_newer_format_is_refused(tmp_path):
    store = stored(str(tmp_path))
    Path("trial-0/model", MANIFEST).write_text(json.dumps({"format": 3, "files": {}}))
    with pytest.raises(HptuneError, match="Upgrade hptune"), store.reading("trial-0/model"):
        pass


def test_folders_are_found_under_an_earlier_output(tmp_path):
    stored(str(tmp_path / "old"))
    with ArtifactStore((str(tmp_path / "new"), str(tmp_path / "old"))).reading("trial-0/model") as folder:
        assert folder == tmp_path / "old/trial-0/model"
