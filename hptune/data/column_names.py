"""From the name of a column to its position, and back to what a study file or a flag calls it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hptune.config.yaml_text import inline
from hptune.core.errors import suggestion
from hptune.core.metrics import as_list
from hptune.data.table import Table


def plain_name(name: object) -> str:
    """A column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).lower())


def is_index(name: object) -> bool:
    """Whether a column has the name that pandas gives its index."""
    return re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", str(name)) is not None


def column_names(table: Table, position: int) -> str | int | list[str | int]:
    """What `data.columns` calls a column: several names if it combines several columns."""
    parts = table.parts.get(position)
    return list(map(table.name, parts)) if parts else table.name(position)


def _names_by_role(table: Table, positions: Mapping[str, int | list[int]]) -> dict[str, Any]:
    return {r: [*map(table.name, n)] if isinstance(n, list) else column_names(table, n) for r, n in positions.items()}


def columns_key(table: Table, positions: Mapping[str, int | list[int]]) -> str:
    return f"`columns: {inline(_names_by_role(table, positions))}`"


def columns_flag(table: Table, positions: Mapping[str, int | list[int]]) -> str:
    """A role that has several columns is repeated."""
    pairs = (f"{role}={name}" for role, names in _names_by_role(table, positions).items() for name in as_list(names))
    return "--columns " + shlex.quote(",".join(pairs))


def position_of(table: Table, key: str, name: int | str) -> int:
    """The column that a key of the study file names."""
    return positions_of(table, key, [name])[0]


def positions_of(table: Table, key: str, names: Iterable[int | str]) -> list[int]:
    exact, plain = defaultdict(list), defaultdict(list)
    for position, other in enumerate(table.names or ()):
        exact[other].append(position)
        plain[plain_name(other)].append(position)

    def find(name: int | str) -> int:
        if isinstance(name, int):
            if not 0 <= name <= (last := len(table.columns) - 1):
                raise table.error(f"{key} is {name}, but the columns are numbered 0 to {last}.", "Use one of those.")
            return name
        if table.names is None:
            raise table.error(f"it has no header to find {name} in.", f"Give {key} a position from 0.")
        if not (found := exact[name] or plain[plain_name(name)]):
            raise table.error(f"no column is named {name} ({key}).", suggestion(name, table.names))
        if len(found) > 1:
            raise table.error(f"two columns are named {name}.", f"Give {key} a position from 0.")
        return found[0]

    return list(map(find, names))
