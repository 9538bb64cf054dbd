"""The study file that `init` is about to write."""

import re
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from hptune.config.yaml_text import inline
from hptune.core.metrics import as_list

_WHAT_RUNS = ("task", "folder", "command", "objective")
_KEY_ORDER = ("name", *_WHAT_RUNS, "data", "params", "metric", "direction", "search", "output")
_COMMENT_COLUMN, _MAX_COLUMNS_SHOWN = 44, 30


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[tuple[str, ...], str] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)
    """The lines that tell the user what was inferred."""
    not_carried: list[str] = field(default_factory=list)
    """What another tool's search had that this study lacks, or has in another form."""

    def name_after(self, source: str) -> None:
        """`source` is a file's path, or anything else that ends in a name."""
        stem = re.split(r"[/\\]", source.rstrip("/\\"))[-1].partition(".")[0]
        words = re.findall(r"[^\W_]+", stem[:40]) or ["study"]
        self.values["name"] = "-".join([*words, token_hex(2)])
        self.comments["name",] = "its results are kept under this name"

    def text(self, heading: str) -> str:
        blocks = [[f"# {heading}"]]
        if self.not_carried:
            blocks[0] += ["#", "# Not carried over as it was:", *(f"# - {_one_line(n)}" for n in self.not_carried)]
        for key in filter(self.values.__contains__, _KEY_ORDER):
            value = self.values[key]
            if isinstance(value, dict):
                inside = [self._line(f"  {inline(name)}: {inline(item)}", key, name) for name, item in value.items()]
                blocks.append([self._line(f"{key}:", key), *inside])
            elif key in (*_WHAT_RUNS, "direction") and len(blocks) > 1:
                blocks[-1].append(self._line(f"{key}: {inline(value)}", key))
            else:
                blocks.append([self._line(f"{key}: {inline(value)}", key)])
        return "\n\n".join(map("\n".join, blocks)) + "\n"

    def _line(self, text: str, *key: str) -> str:
        return f"{text:{_COMMENT_COLUMN - 2}}  # {_one_line(self.comments[key])}" if key in self.comments else text


def shown_columns(names: str | int | list[str | int]) -> str:
    shown = [f"column {name}" if isinstance(name, int) else name for name in as_list(names)]
    if len(shown) > _MAX_COLUMNS_SHOWN:
        return f"{shown[0]} + {shown[1]} + ... + {shown[-1]} ({len(shown):,} columns)"
    return " + ".join(shown)


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
