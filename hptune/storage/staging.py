"""Makes an export or a report appear whole or not at all, and never in the place of a user's file."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hptune.core.errors import HptuneError
from hptune.core.files import set_ordinary_mode


@contextmanager
def staged(destination: Path, may_replace: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """A path for a new file or folder, which is moved to `destination` if the block ends without an error.

    If that name has been taken meanwhile, the result gets a numbered one, which the error names.

    A process that is killed cannot clean up. So the staging folder is visible, and has a fixed name under which the
    next attempt finds and clears it. The lock, which ends with its process, tells an abandoned folder from one in use.
    """
    staging = destination.parent / f"{destination.name}.hptune-partial"
    contents, lock_file = staging / "contents", staging / "lock"
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        cause = f"Another process is writing {destination}."
        raise HptuneError(cause, "Wait for it, or choose another --to.") from None
    try:
        with lock:
            try:
                _remove(contents)
                yield contents
                for path in (contents, *contents.rglob("*")):
                    set_ordinary_mode(path)
                if may_replace(destination):
                    contents.replace(destination)
                elif not _move_if_free(contents, destination):
                    numbered = (destination.with_stem(f"{destination.stem}-{n}") for n in itertools.count(2))
                    kept = next(path for path in numbered if _move_if_free(contents, path))
                    cause = f"{destination} exists now, and hptune overwrites nothing."
                    raise HptuneError(cause, f"The result is in {kept} instead.")
            finally:
                _remove(contents)
    finally:
        # After the lock's release: on NFS, a folder with an open file cannot be removed.
        with suppress(OSError):
            lock_file.unlink(missing_ok=True)
            staging.rmdir()


def _move_if_free(source: Path, target: Path) -> bool:
    """A folder may take the place of an empty one."""
    try:
        if source.is_dir():
            source.rename(target)
        else:
            # Unlike a rename, a link never replaces a file.
            target.hardlink_to(source)
    except OSError:
        if os.path.lexists(target):
            return False
        # Some file systems have no hard links.
        source.rename(target)
    return True


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
