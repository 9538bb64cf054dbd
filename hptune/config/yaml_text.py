"""YAML 1.2 as people type it: `1e-5` is a number, `no` is text, and a repeated key is an error."""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.reader import ReaderError

from hptune.core.errors import InputError, Problem, raise_problems

Key = tuple[str, ...]

LARGEST_FILE = 256 << 10
MAX_DEPTH = 20
MAX_VALUES = 100_000
"""With every alias written out."""

_TAG = "tag:yaml.org,2002:"
_AS_TYPED = ("name", "command")
"""Keys whose values are words, so that `3.10` does not become `3.1`."""


class _Constructor(SafeConstructor):
    """Leaves dates as the text that was typed."""

    def construct_scalar(self, node: Any) -> Any:
        # JSON writes an emoji as a surrogate pair.
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


_Constructor.add_constructor(f"{_TAG}timestamp", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor(f"{_TAG}value", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml


def read_file(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror}.", "Check the path.", place=str(path)) from None
    if len(raw) > LARGEST_FILE:
        cause = f"it is over {LARGEST_FILE >> 10} KiB, too large for {what}."
        raise InputError(cause, "Check the path.", place=str(path))
    return raw


def parse(text: str | bytes, origin: str) -> tuple[Any, dict[Key, int]]:
    """The value, and the line of each key in it."""
    yaml, lines = _yaml(), dict[Key, int]()
    try:
        _check_size(text, origin)
        if (node := yaml.compose(text)) is None:
            return None, {}
        raise_problems(_walk(node, (), lines, origin))
        return yaml.constructor.construct_document(node), lines
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise _explained(error, text, origin) from None


def inline(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inline(key)}: {inline(child)}' for key, child in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value, default=str).replace("e-0", "e-")
    if re.fullmatch(r"-{0,2}\.{0,2}[\w/][\w./+=@ -]*", value) and _yaml().load(f"[{value}]") == [value]:
        return value
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped) + '"'


def _check_size(text: str | bytes, origin: str) -> None:
    """Reads only the parser's events, so that a file is refused before anything large is built."""
    count = 0
    anchors: dict[str, tuple[int, int]] = {}  # The size and the height of each anchored value.
    opened: list[list[Any]] = []  # Of each open collection: its anchor, the count before it, and its greatest depth.
    for event in _yaml().parse(text):
        place, depth = f"{origin}:{event.start_mark.line + 1}", len(opened)
        if isinstance(event, events.CollectionStartEvent):
            opened.append([event.anchor, count, depth + 1])
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            anchors[anchor] = count - before, depth - len(opened)
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise InputError(f"the alias *{event.anchor} is inside what it names.", "Remove it.", place=place)
            size, below = anchors.get(event.anchor, (1, 0))
            count, depth = count + size, depth + below
        elif isinstance(event, events.ScalarEvent):
            # A long text weighs as much as many values.
            anchors[event.anchor] = 1 + len(event.value) // 100, 0
            count += anchors[event.anchor][0]
        if opened:
            depth = opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH:
            cause = f"it is nested over {MAX_DEPTH} levels deep."
            raise InputError(cause, "Check the brackets and the indents.", place=place)
        if count > MAX_VALUES:
            cause = f"with its aliases written out, it has over {MAX_VALUES:,} values."
            raise InputError(cause, "Use fewer.", place=place)


def _walk(node: Any, key: Key, lines: dict[Key, int], origin: str) -> list[Problem]:
    """Records the line of each key in `lines`, and returns a problem for each repeated key."""
    if isinstance(node, SequenceNode):
        return [problem for child in node.value for problem in _walk(child, key, lines, origin)]
    if not isinstance(node, MappingNode):
        if len(key) == 1 and key[0] in _AS_TYPED and node.tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}bool"):
            node.tag = f"{_TAG}str"
        return []
    problems, seen = [], dict[str, int]()
    for name, child in node.value:
        if isinstance(name, ScalarNode):
            line = name.start_mark.line + 1
            if name.value in seen:
                cause = f'found duplicate key "{name.value}", first on line {seen[name.value]}.'
                problems.append(Problem(f"{origin}:{line}", cause, "Keep one."))
            seen[name.value] = line
            lines.setdefault((*key, name.value), line)
            problems += _walk(child, (*key, name.value), lines, origin)
    return problems


def _explained(error: Exception, text: str | bytes, origin: str) -> InputError:
    # The library's own message quotes the line, which may hold a password.
    if isinstance(error, ReaderError):
        if isinstance(text, bytes) and error.encoding != "unicode":
            line = text.count(b"\n", 0, error.position) + 1
            return InputError("this is not UTF-8 text.", "Save the file as UTF-8.", place=f"{origin}:{line}")
        line = (text if isinstance(text, str) else text.decode(errors="replace")).count("\n", 0, error.position) + 1
        return InputError("not valid YAML: it has a control character.", "Remove it.", place=f"{origin}:{line}")
    mark = getattr(error, "problem_mark", None)
    place = f"{origin}:{mark.line + 1}" if mark else origin
    problem = str(getattr(error, "problem", None) or "a value cannot be read")
    if "'\\t'" in problem:
        return InputError("not valid YAML: this line has a tab.", "Replace it with spaces.", place=place)
    fix = "Indent with spaces, and quote text that holds `: `, `#` or brackets."
    return InputError(f"not valid YAML: {problem.partition(' with value')[0]}.", fix, place=place)
