"""Folders that appear whole or not at all, on a disk or behind an fsspec URL.

A folder is written once under a new name and never changed. It counts only when the database points to it.
"""

import hashlib
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import xxhash

from hptune.core.errors import CannotRead, CannotWrite, Damaged, HptuneError, InputError, missing_extra, one_line
from hptune.core.files import MANIFEST, is_adapter, set_ordinary_mode
from hptune.core.write_failures import write_failure

FORMAT = 2
"""Only a LoRA adapter has format 2, which release 1 would export as if it were a model. Other folders have 1."""


def new_key(parent: str, label: str) -> str:
    return f"{parent}/{label}-{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True)
class ArtifactStore:
    roots: tuple[str, ...]
    """New folders go under the first root. The others are where the study's output used to be."""

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """A scratch folder to fill, which becomes `key` if the block ends without an error."""
        target = f"{self.roots[0]}/{key}"
        remote = "://" in target
        scratch = Path(tempfile.gettempdir(), f"hptune-{uuid.uuid4().hex}") if remote else Path(f"{target}.partial")
        try:
            scratch.mkdir(parents=True)
            yield scratch
            for weights in scratch.rglob("*.safetensors"):
                set_ordinary_mode(weights)
            files = {path.relative_to(scratch).as_posix(): _checksum(path) for path in _files(scratch)}
            manifest = {"format": FORMAT if is_adapter(scratch) else 1, "files": files}
            (scratch / MANIFEST).write_text(json.dumps(manifest))
            if remote:
                _upload(scratch, [*files, MANIFEST], target)
            else:
                _fsync([*scratch.rglob("*"), scratch])
                scratch.rename(target)
                _fsync([scratch.parent])
        except Exception as error:
            if reason := write_failure(error):
                cause = f"cannot save {key}: {reason}. Everything saved before is intact."
                fix = "Free some space or change `output`, then run again to continue."
                raise CannotWrite(cause, fix, place=self.roots[0]) from error
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def location(self, key: str) -> str:
        """Where a folder is, or else where it should be."""
        locations = [f"{root}/{key}" for root in self.roots]
        if len(locations) == 1:
            return locations[0]
        return next((location for location in locations if _exists(f"{location}/{MANIFEST}")), locations[0])

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        """A local folder with the contents of `key`, checked against its manifest."""
        with ExitStack() as stack:
            try:
                location = self.location(key)
                folder = Path(location)
                if "://" in location:
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hptune-")))
                    _download(location, folder)
                _verify(folder, location)
            except HptuneError:
                raise
            except Exception as error:
                cause = f"cannot read {key} ({one_line(error)}). Nothing is lost."
                fix = "Check that the output can be reached, then run again."
                raise CannotRead(cause, fix, place=self.roots[0]) from error
            yield folder

    def append(self, key: str, text: str) -> None:
        """Adds to a log. Losing a log is no reason to stop a study."""
        with suppress(Exception), fsspec.open(f"{self.roots[0]}/{key}", "ab") as file:
            file.write(text.encode())

    def children(self, parent: str = "") -> list[str]:
        """What a folder holds, or nothing if it cannot be listed."""
        filesystem, path = _open(f"{self.roots[0]}/{parent}")
        try:
            names = filesystem.ls(path, detail=False)
        except Exception:
            return []
        return [posixpath.join(parent, posixpath.basename(name.rstrip("/"))) for name in names]

    def remove(self, key: str) -> None:
        """Removes a folder from the first root. What cannot be removed is left for a later sweep.

        Earlier roots are left alone: after a project folder is copied, they belong to the original.
        """
        with suppress(CannotWrite):
            remove_folder(f"{self.roots[0]}/{key}")


def remove_folder(location: str) -> None:
    """Removes as much of a folder as it can, and raises CannotWrite unless all of it is gone."""
    try:
        if "://" in location:
            filesystem, path = _open(location)
            with suppress(FileNotFoundError):
                filesystem.rm(path, recursive=True)
            # A bulk delete on S3 succeeds even when it was denied some of the files.
            filesystem.invalidate_cache()
            if remaining := filesystem.find(path):
                raise OSError(f"{remaining[0]} is still there")
        else:
            shutil.rmtree(location, ignore_errors=True)
            # The first pass goes on after an error, and this one reports it.
            with suppress(FileNotFoundError):
                shutil.rmtree(location)
    except Exception as error:
        raise CannotWrite(f"cannot remove it ({one_line(error)}).", place=location) from error


def may_exist(location: str) -> bool:
    """Whether a folder exists, or cannot be reached to find out."""
    try:
        return _exists(location)
    except Exception:
        return True


def _open(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    try:
        filesystem, path = fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and location.startswith("s3://"):
            raise missing_extra("An output on S3", "s3") from None
        fix = "Give a folder, or a URL that fsspec can open here."
        raise InputError(f"{one_line(error)}.", fix, place="output") from None
    # Other workers write here too.
    filesystem.invalidate_cache()
    return filesystem, path


def _exists(location: str) -> bool:
    filesystem, path = _open(location)
    return bool(filesystem.exists(path))


def check_output(output: str) -> None:
    _open(output)


def _download(location: str, folder: Path) -> None:
    filesystem, path = _open(location)
    for name in filesystem.find(path):
        local = folder / name.removeprefix(path).lstrip("/")
        local.parent.mkdir(parents=True, exist_ok=True)
        filesystem.get_file(name, str(local))


def _upload(folder: Path, names: list[str], target: str) -> None:
    try:
        filesystem, path = _open(target)
        for name in names:
            if "file" in filesystem.protocol:
                filesystem.makedirs(f"{path}/{name}".rpartition("/")[0], exist_ok=True)
            filesystem.put_file(str(folder / name), f"{path}/{name}")
    except Exception as error:
        raise OSError(one_line(error)) from error


def _fsync(paths: list[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _verify(folder: Path, location: str) -> None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version, files = manifest["format"], manifest["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise Damaged(f"{location} is missing or incomplete") from None
    if version > FORMAT:
        raise HptuneError(f"{location} has format {version}, and this hptune reads up to {FORMAT}.", "Upgrade hptune.")
    for name, checksum in files.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise Damaged(f"{location} is damaged: {name} is not what was written")


@dataclass(frozen=True)
class TrialArtifacts:
    """Where one run's models and checkpoints go."""

    store: ArtifactStore
    home: str
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of the latest folder that was put under each label."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def reading(self, key: str) -> AbstractContextManager[Path]:
        return self.store.reading(key)

    def remove(self, key: str) -> None:
        self.store.remove(key)

    def put(self, label: str, write: Callable[[Path], None]) -> str:
        key = new_key(self.home, label)
        with self.store.writing(key) as folder:
            write(folder)
            self.sizes[label] = sum(path.stat().st_size for path in _files(folder))
        return key
