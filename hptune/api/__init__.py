"""What the command line calls, and what `hptune` exports."""

from hptune.api.result import Result
from hptune.api.run import run
from hptune.api.status import load

__all__ = ["Result", "load", "run"]
