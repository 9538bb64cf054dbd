"""A study's status and trials as HTML for a notebook's cell. It has no script, and takes the notebook's styles."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from hptune.reporting import tables
from hptune.reporting.tables import Data
from hptune.tracking import formatting

_MAX_TRIALS = 60


def _macros() -> Any:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = resources.files(__package__).joinpath("notebook.html").read_text("utf-8")
    return environment.from_string(template, {"formatting": formatting, "tables": tables}).module


def status_html(status: Data) -> str:
    return str(_macros().status(status))


def trials_html(trials: Sequence[Data]) -> str:
    """A long study shows its first and last trials."""
    header, *rows = tables.trials(trials)
    if len(rows) > _MAX_TRIALS:
        rows[_MAX_TRIALS // 2 : -_MAX_TRIALS // 2] = [["..."] * len(header)]
    return str(_macros().table([header, *rows]))
