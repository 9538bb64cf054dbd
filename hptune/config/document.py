"""A study file as written: its values, where each one stands, and `--set` on top."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor

from hptune.config.errors import InputError
from hptune.config.paths import anchored

Key = tuple[str, ...]

VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_DOMAIN_KEYS = ("low", "high", "log", "step", "type", "default", "choices", "value", "when")
_SET = "--set"


class _Constructor(SafeConstructor):
    """Leaves dates as the text that was typed."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


@dataclass
class Document:
    values: dict[str, Any]
    folder: Path
    origin: str = "the study"
    places: dict[Key, str] = field(default_factory=dict)
    file: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            raw = path.read_bytes()
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except OSError as error:
            raise InputError(f"{path}: cannot read the study file: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: the study file is not UTF-8 text. Save it as UTF-8.") from None
        document = cls({}, path.absolute().parent, str(path), file=Path(os.path.normpath(path.absolute())))
        try:
            values = json.loads(text) if "\t" in text and text.lstrip().startswith("{") else None
        except ValueError:
            values = None
        if values is None:
            values = _parse(text, str(path))
            document._note_lines(_yaml().compose(text), ())
        if not isinstance(values, dict):
            raise InputError(f"{path}: a study file is a YAML mapping. Start with `task: embedding` and `data:`.")
        document.values = {"name": path.stem, **values}
        return document

    def _note_lines(self, node: Any, key: Key) -> None:
        if isinstance(node, MappingNode):
            for name, child in node.value:
                self.places[(*key, str(name.value))] = f"{self.origin}:{name.start_mark.line + 1}"
                self._note_lines(child, (*key, str(name.value)))

    def move_to_its_folder(self) -> None:
        """Applies the key `folder`, which says where relative paths start if not beside the file."""
        if "folder" in self.values:
            folder = self.folder / Path(str(self.expanded("folder")["folder"])).expanduser()
            if not folder.is_dir():
                raise InputError(f"{self.place('folder')}: there is no folder {folder}. Name the one with the data.")
            self.folder = Path(os.path.normpath(folder))
            del self.values["folder"]

    def place(self, *key: object) -> str:
        """`file:line` of a key, or of the nearest enclosing key that was written."""
        names = tuple(map(str, key))
        return next((self.places[names[:n]] for n in range(len(names), 0, -1) if names[:n] in self.places), self.origin)

    def set(self, dotted: str, value: Any) -> None:
        key = _split(dotted)
        node = self.values
        for name in key[:-1]:
            if not isinstance(node.get(name), dict):
                # `search.sampler.seed=1` keeps the name that `sampler: tpe` gave.
                named = name in ("sampler", "pruner") and isinstance(node.get(name), str)
                node[name] = {"name": node[name]} if named else {}
            node = node[name]
        node[key[-1]] = anchored(value, key, Path.cwd())
        self.places = {known: place for known, place in self.places.items() if known[: len(key)] != key}
        self.places[key] = _SET

    def expanded(self, *names: str) -> dict[str, Any]:
        """The values, or the named top-level ones, with `${VAR}` read from the environment."""
        return {name: self._expand(value, (name,)) for name, value in self.values.items() if name in names or not names}

    def _expand(self, value: Any, key: Key) -> Any:
        if isinstance(value, Mapping):
            return {str(name): self._expand(child, (*key, str(name))) for name, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._expand(child, key) for child in value]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str):
            return value

        def read(match: re.Match[str]) -> str:
            name, default = match.groups()
            if default is None and name not in os.environ:
                raise InputError(
                    f"{self.place(*key)}: {'.'.join(key)} reads the environment variable {name}, which is not set. "
                    f"Set it, or give a default: ${{{name}:-value}}."
                )
            return os.environ.get(name) or default or ""

        text = VARIABLE.sub(read, value)
        if VARIABLE.fullmatch(value) and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", text):
            return json.loads(text)
        return text


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """The key and the value of one `--set KEY=VALUE`."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {assignment}: expected KEY=VALUE, such as --set search.trials=40.")
    return key.strip(), _parse(text, f"--set {key}")


def _split(dotted: str) -> Key:
    """Parameter names hold dots of their own: `params.optimizer.momentum.high` has three parts."""
    first, *rest = dotted.split(".")
    if first != "params" or not rest:
        return (first, *rest)
    if len(rest) > 1 and rest[-1] in _DOMAIN_KEYS:
        return (first, ".".join(rest[:-1]), rest[-1])
    return (first, ".".join(rest))


def _yaml() -> YAML:
    # YAML 1.2: `1e-5` is a number, `no` is text and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml


def _parse(text: str, origin: str) -> Any:
    try:
        return _yaml().load(text)
    except YAMLError as error:
        # The library's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}:{mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or "unreadable character"
        if isinstance(error, DuplicateKeyError):
            raise InputError(f"{place}: {problem.partition(' with value')[0]}. Keep one of the two.") from None
        raise InputError(
            f"{place}: not valid YAML: {problem}. Indent with spaces, and quote text that holds `: `, `#` or brackets."
        ) from None
