"""Deletes a stored study and its files."""

from contextlib import suppress
from pathlib import Path

from hptune.config.document import Document
from hptune.core.errors import CannotWrite, HptuneError, Problem
from hptune.storage import catalog, queries
from hptune.storage.artifacts import may_exist, remove_folder
from hptune.study.open import Overrides, Target


def target_to_delete(study: str, storage: str | None, changes: Overrides) -> Target:
    """Like `Target.of`, but it also accepts the name of a partly deleted study."""
    try:
        return Target.of(study, storage, changes)
    except catalog.PartlyDeleted as error:
        record = error.record
        return Target(record.name, error.storage, Document({"name": record.name}, Path.cwd()), stored=record)


def trials_to_delete(target: Target) -> int | None:
    """The number of the study's trials, or None if it is partly deleted already."""
    with target.database() as database, suppress(catalog.PartlyDeleted):
        record = target.record(database)
        return sum(database.read(lambda tx: queries.standing(tx, record)).counts.values())
    return None


def delete(target: Target) -> list[str]:
    """Deletes a study or finishes deleting it, and returns the folders that were left on purpose.

    The study's rows go last, because they say where its files are.
    """
    with target.database() as database:
        try:
            record = target.record(database)
        except catalog.PartlyDeleted as error:
            record = error.record
        folders, spared = [], []
        for member in catalog.begin_deletion(database, record, target.output()):
            current, *earlier = target.store(member).roots
            folders.append(current)
            for folder in earlier:
                # A SQLite file is copied with its project, and the copy's earlier outputs are then the original's.
                if database.file and Path(folder).parent.parent != database.file.parent:
                    spared.append(folder)
                else:
                    folders.append(folder)
        _remove_folders(folders, record.name)
        catalog.finish_deletion(database, record)
    return [folder for folder in spared if may_exist(folder)]


def _remove_folders(folders: list[str], name: str) -> None:
    failures: list[Problem] = []
    for folder in folders:
        try:
            remove_folder(folder)
        except CannotWrite as error:
            failures += error.problems
        with suppress(OSError):
            Path(folder).parent.rmdir()
    if failures:
        fix = "Fix the cause, then run `hptune delete` again to finish."
        raise HptuneError.of([*failures, Problem("", f"The study {name} is only partly deleted.", fix)])
