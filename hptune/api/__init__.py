"""What the command line calls, and what `hptune` exports."""

from hptune.api.result import Result, load
from hptune.api.running import run

__all__ = ["Result", "load", "run"]
