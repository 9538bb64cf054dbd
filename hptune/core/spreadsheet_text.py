"""Keeps a spreadsheet from running a CSV cell as a formula."""

import re
from typing import Any

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d++)?")


def csv_cell(value: Any) -> Any:
    """An apostrophe goes before text that begins like a formula. A negative number stays as it is."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
