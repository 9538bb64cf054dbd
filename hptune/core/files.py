"""Tells the user's files in a stored folder from hptune's own, and copies them."""

import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

MANIFEST = "hptune-manifest.json"
STATE_FILE = "hptune-state.json"
"""It holds `trial.state`, where the user's code may have put a secret."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_MARK = "hptune-adapter.json"
"""Tells a LoRA adapter that hptune saved from one that a user's own code saved."""
ADAPTER_FOLDER = "adapter"
"""Holds the adapter beside a merged model."""


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_MARK).is_file()


def copy_files(source: Path, target: Path, without: Collection[str] = ()) -> None:
    """Leaves out hptune's own files, sockets, pipes and broken links."""
    _copy(source, target, [*without, MANIFEST, STATE_FILE])


def _copy(source: Path, target: Path, without: Collection[str] = ()) -> None:
    """`shutil.copytree` would go on after the disk is full, and then raise a list of texts."""
    if source.is_file():
        shutil.copy2(source, target)
    elif source.is_dir():
        paths = [path for path in source.iterdir() if path.name not in without]
        target.mkdir(parents=True, exist_ok=True)
        for path in paths:
            _copy(path, target / path.name)


def set_ordinary_mode(path: Path) -> None:
    """The mode that the umask gives a new file. safetensors writes files that only their owner can read."""
    os.umask(umask := os.umask(0o077))
    mode = path.stat().st_mode
    # Some file systems have no modes.
    with suppress(OSError):
        path.chmod(mode & stat.S_ISGID | (0o777 if mode & stat.S_IXUSR else 0o666) & ~umask)
