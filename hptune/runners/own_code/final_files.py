"""Keeps the files that own code leaves in its trial directory when it ends, beside those of its best epoch."""

import shutil
from pathlib import Path

from hptune.core.events import Finished
from hptune.core.files import copy_files
from hptune.core.protocols import Artifacts

LAST_EPOCH = "last-epoch"

Listing = dict[Path, tuple[int, int, int]]


def listing(directory: Path) -> Listing:
    """Each file by its relative path, with what changes when it is written."""
    stats = {path.relative_to(directory): path.stat() for path in directory.rglob("*") if path.is_file()}
    return {path: (stat.st_size, stat.st_mtime_ns, stat.st_ino) for path, stat in stats.items()}


def keep_final_files(
    directory: Path, last_saved: Listing, artifacts: Artifacts, best_model: str | None, last_is_best: bool
) -> Finished:
    """Stores a new model folder if the best epoch's lacks any file. `last_saved` lists the last report's files."""
    files = listing(directory)
    late = {path for path, stat in files.items() if last_saved.get(path) != stat}
    if not files or (best_model and last_is_best and not late):
        return Finished()
    if not best_model or last_is_best:
        model = artifacts.put("final", lambda folder: copy_files(directory, folder))
        return Finished(model, {"kept_files": "best" if last_is_best else "last"})
    with artifacts.reading(best_model) as best:
        taken = {path.name for path in best.iterdir()}
        added = [path for path in files if path in late or not (best / path).exists()]
        places = {path: path if path in late and path.parts[0] not in taken else LAST_EPOCH / path for path in added}
        if not places:
            return Finished()

        def write(folder: Path) -> None:
            copy_files(best, folder)
            for path, place in places.items():
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(directory / path, folder / place)

        last_files = sorted({place.parts[0] for place in places.values()})
        return Finished(artifacts.put("final", write), {"kept_files": "both", "last_files": last_files})
