"""Ends the processes that some code has started, known by an environment variable that they all inherit.

A process tree or a process group would miss those that were left behind or that moved to a session of their own.
Also a script, `descendants.py NAME VALUE`, so it imports nothing of hptune.
"""

import os
import sys
from contextlib import suppress

import psutil


def kill_marked(name: str, value: str) -> None:
    spared = (os.getpid(), os.getppid())
    for process in psutil.process_iter():
        # On macOS, reading the environment of a process that is ending can raise SystemError.
        with suppress(psutil.Error, OSError, SystemError):
            if process.pid not in spared and process.environ().get(name) == value:
                process.kill()


if __name__ == "__main__":
    kill_marked(*sys.argv[1:])
