"""Ends a command that failed or was interrupted with a message and an exit status."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from hptune.core.errors import HptuneError, InputError
from hptune.core.write_failures import full_disk


@contextmanager
def interruptible(advice: str) -> Iterator[None]:
    from hptune.worker.signals import Interrupted

    try:
        yield
    except Interrupted as stop:
        print(f"Stopped by {stop}. {advice}", file=sys.stderr)
        raise typer.Exit(128 + stop.number) from None


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except HptuneError as error:
        # A library that cannot be imported may only lack room for a temporary file.
        cause = error.__cause__ if isinstance(error, InputError) else None
        shown = (full_disk(cause) if cause else None) or error
        print(shown, file=sys.stderr)
        sys.exit(shown.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not (full := full_disk(error)):
            raise
        print(full, file=sys.stderr)
        # It may be standard output that is full, and Python would flush that again as it exits.
        sys.stdout = None
        sys.exit(full.exit_status)
