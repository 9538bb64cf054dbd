"""Reads the texts of the command line's arguments, and writes them again for the commands that hptune suggests."""

import re
import shlex

from hptune.config.secrets import for_sharing
from hptune.core.errors import InputError


def parse_where(conditions: list[str] | None) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    for condition in conditions or ():
        column, equals, value = condition.partition("=")
        if not (column and equals):
            raise InputError(f"--where takes COLUMN=VALUE, not {condition}.", "Write it as in --where answer=accept.")
        values.setdefault(column, []).append(value)
    return {column: listed if len(listed) > 1 else listed[0] for column, listed in values.items()}


def unescaped(template: str | None) -> str | None:
    return template and template.replace("\\n", "\n").replace("\\t", "\t")


def parse_roles(flags: list[str] | None) -> dict[str, object]:
    roles: dict[str, list[int | str | None]] = {}
    for pair in re.split(r",\s*(?=\w+=)", ",".join(flags)) if flags else ():
        role, equals, column = map(str.strip, pair.partition("="))
        if not equals:
            cause = "expected ROLE=COLUMN."
            raise InputError(cause, "Write it as in --columns text=review,label=2.", place=f"--columns {pair}")
        roles.setdefault(role, []).append(int(column) if column.isdecimal() else column or None)
    # A role without a column has none.
    return {role: names[-1] if len(set(names)) == 1 or None in names else names for role, names in roles.items()}


def study_arguments(study: str, storage: str | None, changes: list[str] | None) -> str:
    """The arguments that name this study again, without a server's URL, which may hold a password."""
    parts = [study]
    for change in changes or ():
        key, _, value = change.partition("=")
        if key.strip() == "storage":
            storage = storage or value
        elif key.strip() != "search.trials":
            parts += ["--set", f"{key}={for_sharing(key, value)}"]
    if storage:
        parts += ["--storage", storage if storage.startswith("sqlite") or ":" not in storage else "URL"]
    return shlex.join(parts)


def refuse_misplaced_urls(arguments: list[str]) -> None:
    """Runs before the parser, whose error message would quote the URL with its password."""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if re.match(r"(sqlite|postgres|mysql|mariadb)[\w+]*://", word) and before != "--storage":
            raise InputError("A database's URL goes after --storage.")
