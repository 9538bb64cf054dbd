"""Turns what a user calls a study (a file, a dict or a name) into its storage, its record and its files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hptune.artifacts.store import ArtifactStore
from hptune.config.document import Document, parse_assignment
from hptune.config.paths import anchored, local_path, storage_url
from hptune.config.schema import placement
from hptune.config.study import TASKS, Study, build_study, read_spec

if TYPE_CHECKING:
    from hptune.data.dataset import Dataset
    from hptune.search.database import Database
    from hptune.search.records import StudyRecord

Source = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Mapping[str, Any] | Iterable[str] | None
"""Values by dotted key, or `KEY=VALUE` texts as `--set` takes them."""

_DEFAULT_STORAGE = "runs/studies.db"
_STUDY_FILES = (".yaml", ".yml", ".json")


def default_storage(flag: str | None = None, folder: Path | None = None) -> str:
    if given := flag or os.environ.get("HPTUNE_STORAGE"):
        return storage_url(given, Path.cwd())
    return storage_url(_DEFAULT_STORAGE, folder or Path.cwd())


@dataclass
class Target:
    name: str
    storage: str
    document: Document
    """The study file without its storage. For a study given by name, it is the stored one."""
    by_name: bool = False

    @classmethod
    def of(cls, source: Source, storage: str | os.PathLike[str] | None = None, overrides: Overrides = None) -> "Target":
        changes = list(overrides.items() if isinstance(overrides, Mapping) else map(parse_assignment, overrides or ()))
        by_name = False
        if isinstance(source, Mapping):
            document = Document({"name": "study", **anchored(source, (), Path.cwd())}, Path.cwd())
        elif Path(source).is_file() or Path(source).suffix.lower() in _STUDY_FILES or os.sep in str(source):
            document = Document.read(Path(source))
        else:
            document, by_name = Document({"name": str(source)}, Path.cwd()), True
        for key, value in changes:
            document.set(key, value)
        place = placement(document, storage=storage is None)
        url = (
            storage_url(place.storage, document.folder)
            if place.storage
            else default_storage(os.fspath(storage or ""), document.folder)
        )
        target = cls(place.name, url, document, by_name)
        if by_name:
            with target.database() as database:
                target.document = stored_document(target.record(database))
            for key, value in changes:
                target.document.set(key, value)
        target.document.values.pop("storage", None)
        return target

    def database(self) -> "Database":
        from hptune.search.database import Database

        return Database(self.storage)

    def record(self, database: "Database") -> "StudyRecord":
        from hptune.search import catalog

        return catalog.get(database, self.name)

    def output(self, record: "StudyRecord | None" = None) -> str:
        if self.by_name and record and self.document.place("output") != "--set":
            stored = record.outputs[0]
            # In the default layout the output lies beside the SQLite file, wherever the two have been moved.
            beside = Path(self.storage.removeprefix("sqlite:///")).parent / Path(stored).name
            return str(beside) if self.storage.startswith("sqlite:///") and (beside / record.id).is_dir() else stored
        location = placement(self.document, storage=False).output or f"runs/{self.name}"
        return str(local_path(location, self.document.folder) or location).rstrip("/")

    def store(self, record: "StudyRecord") -> ArtifactStore:
        """A study keeps to a folder of its own inside its output, which may hold other things."""
        outputs = [self.output(record), *record.outputs]
        return ArtifactStore(tuple(f"{output}/{record.id}" for output in dict.fromkeys(outputs)))

    def prepare(self) -> "tuple[Study, Dataset]":
        """The study and its data, after every check that needs no torch."""
        from hptune.data.dataset import load_dataset
        from hptune.search.methods import check_methods

        spec = read_spec(self.document)
        assert spec.data
        data = load_dataset(spec.data, TASKS[spec.task].shapes, self.document)
        study = build_study(spec, self.document, data.facts)
        check_methods(study)
        return study, data


def stored_document(record: "StudyRecord") -> Document:
    values = {**record.definition["values"], "name": record.name}
    return Document(values, Path(record.definition["folder"]), f"the stored study {record.name}")
