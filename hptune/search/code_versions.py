"""The versions of the user's code that a study has run. Only trials of the current code can win."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

Digests = Mapping[str, Sequence[str]]
"""For each file or object, the digests of its bytes, and of its code without comments and layout."""


class CodeVersion(TypedDict):
    files: Digests
    group: int
    """Versions that give the same scores share a group."""


def edited(version: CodeVersion, code: Digests) -> list[str]:
    """The names whose code differs. A file that only one side has came or went with an edit to another."""
    before = {_module(name): digests for name, digests in version["files"].items()}
    return [name for name, digests in code.items() if set(digests).isdisjoint(before.get(_module(name), digests))]


def _module(name: str) -> str:
    """A module may become a package, with no edit to the files that import it."""
    return name.removesuffix("/__init__.py").removesuffix(".py")


def comparable(versions: Sequence[CodeVersion]) -> list[int]:
    """The indices of the versions that give the scores of the last, which is the current one."""
    return [index for index, version in enumerate(versions) if version["group"] == versions[-1]["group"]]


def current_index(versions: Sequence[CodeVersion], code: Digests) -> int | None:
    """The version that this code is, or None if the study has moved on to code that scores differently."""
    return next((index for index in reversed(comparable(versions)) if not edited(versions[index], code)), None)


def with_version(
    versions: Sequence[CodeVersion], files: Digests, scored_code: Digests, keep_scores: bool
) -> list[CodeVersion]:
    """Makes `files` the current version. `scored_code` is the part of them that a trial's score depends on.

    `keep_scores` says that the latest edit changed no score, whether that edit is new or an earlier run has seen it.
    """
    same = [version for version in versions if not edited(version, scored_code)]
    # An edit that is undone brings the earlier trials back.
    current = CodeVersion(files=files, group=same[-1]["group"] if same else len(versions))
    earlier = versions[:-1] if same and same[-1] is versions[-1] else versions
    if not (keep_scores and earlier):
        return [*earlier, current]
    joined = {current["group"]: earlier[-1]["group"]}
    return [CodeVersion(files=v["files"], group=joined.get(v["group"], v["group"])) for v in (*earlier, current)]
