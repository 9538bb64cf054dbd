"""Finds the system's reason for a failed write, in whatever a library has raised."""

import errno
import os
import re

from hptune.core.errors import CannotWrite

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _system_error(error: BaseException | None) -> OSError | None:
    # torch wraps the OSError in another error. safetensors and `shutil.copytree` only quote its number.
    while error is not None:
        if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
            return OSError(errno.ENOSPC, "No folder for temporary files can be written to")
        if not getattr(error, "errno", None) and (quoted := re.search(r"(?:os error|\[Errno) (\d+)", str(error))):
            return OSError(int(quoted[1]), os.strerror(int(quoted[1])))
        if isinstance(error, OSError):
            return error
        error = error.__cause__ or error.__context__
    return None


def write_failure(error: BaseException) -> str | None:
    return None if (cause := _system_error(error)) is None else cause.strerror or str(cause)


def full_disk(error: BaseException) -> CannotWrite | None:
    """The error to show instead, if a full disk or a quota is behind this one."""
    if (cause := _system_error(error)) is None or cause.errno not in _NO_ROOM:
        return None
    fix = "Free some space, also in TMPDIR, and run again."
    return CannotWrite(
        f"The disk is full ({cause.strerror}). Everything saved is intact.", fix, place=str(cause.filename or "")
    )
