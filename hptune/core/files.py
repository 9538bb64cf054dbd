"""Tells the user's files in a stored folder from hptune's own."""

import shutil
from collections.abc import Collection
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

    def left_out(folder: str, names: list[str]) -> list[str]:
        special = [name for name in names if not (Path(folder, name).is_file() or Path(folder, name).is_dir())]
        return [*special, *without, MANIFEST, STATE_FILE] if Path(folder) == source else special

    shutil.copytree(source, target, ignore=left_out, dirs_exist_ok=True)
