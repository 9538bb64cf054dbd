"""The arguments that several commands share, and how their texts are read."""

import re
import shlex
from typing import Annotated

import typer

from hptune.config.secrets import for_sharing
from hptune.core.errors import InputError

StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="A study file, or the name of a stored study.")]
Storage = Annotated[str | None, typer.Option(metavar="URL", help="The database, instead of the study's own.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the study file; repeatable.")
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start over, and keep the stored study under another name.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Run failed settings again, on top of the budget.")]
KeepScores = Annotated[
    bool, typer.Option("--keep-scores", help="The edit to your code changes no score: earlier trials can still win.")
]
Workers = Annotated[int, typer.Option(metavar="N", min=1, help="Run this many trials at once.")]
Header = Annotated[bool | None, typer.Option(help="Whether the first row names the columns.")]
Template = Annotated[str | None, typer.Option(metavar="TEXT", help="Makes the text from {columns}.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="By default it is detected.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trial = Annotated[int | None, typer.Option(metavar="N", min=0, max=2**31 - 1, help="The trial's number.")]
Weights = Annotated[str, typer.Option(help="best, pretrained, trial:N or a model's folder.")]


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
