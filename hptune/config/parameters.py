"""The declaration of a parameter: its type, bounds, default, other names and meaning."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hptune.config.space import canonical_json
from hptune.core.errors import brief, shortened, suggestion
from hptune.core.metrics import as_list
from hptune.core.user_code import is_reference

PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.-]*)\}")
"""A parameter's name in a study's `command`."""
PARAMS_JSON, PARAMS_FILE = "trial.params", "trial.params_file"
"""The placeholders for all the parameters: as a JSON object, and as the path of a file that holds it."""


class BadValue(ValueError):
    """A value is invalid. The cause is a sentence that follows the name of its key, which the caller knows."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".rstrip()


@dataclass(frozen=True)
class Parameter:
    kind: type
    default: Any = None
    """Written into every trial's settings when the study file leaves the parameter out. None writes nothing."""
    implied: Any = None
    """What training assumes when the settings lack the parameter. It is never stored."""
    help: str = ""
    aliases: tuple[str, ...] = ()
    """What Hugging Face's trainers call it. A study is stored and shown under hptune's name."""
    argument_aliases: Mapping[str, str] = field(default_factory=dict)
    """Aliases of dotted arguments that have no declaration, each with the argument's full name."""
    near_names: Mapping[str, str] = field(default_factory=dict)
    """Like `argument_aliases`, but only suggested, because the value is written differently or may mean more."""
    examples: tuple[str, ...] = ()
    """The values that an editor offers."""
    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is excluded."""
    optional: bool = False
    """Whether it may be null."""
    spell: Callable[[str], str] = str
    """Returns the stored spelling of a name, or raises BadValue."""
    read: Callable[[Any], Any] | None = None
    """Converts a value that is more than a number or a name, or raises BadValue."""
    searchable: bool = True
    shown_by_init: bool = False
    """Whether `hptune init` writes it into a new study file."""
    training_only: bool = False
    """Whether the untuned model is the same for all its values. This feeds a stored hash, so it must not change."""
    changes_tokens: bool = False
    """Whether it can change which tokens a text becomes."""
    limited_by_model: bool = False
    """Whether the model sets an upper bound, so that a wider range cannot be suggested safely."""
    needs_libraries: bool = False
    """Whether only torch or the model can tell if a value is valid."""

    def with_default(self, default: Any) -> "Parameter":
        return replace(self, default=default)

    def convert(self, value: Any) -> Any:
        """Returns the value in this parameter's type, or raises BadValue."""
        if self.optional and value in (None, "None"):
            return None
        if self.read:
            return self.read(value)
        if isinstance(value, list):
            choices = shortened(json.dumps(value, default=str), 200)
            raise BadValue("should be one value.", f"To search these, write `{{choices: {choices}}}`.")
        if self.kind is bool:
            if not isinstance(value, bool):
                raise BadValue(f"should be true or false, not {brief(value)}.")
            return value
        if self.kind is str:
            if not isinstance(value, str) or not value:
                raise BadValue(f"should be a name, not {brief(value)}.")
            return self.spell(value)
        return self._number(as_number(value))

    def _number(self, value: Any) -> Any:
        number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
        if not number or (self.kind is int and value != int(value)):
            raise BadValue(f"should be {'a whole' if self.kind is int else 'a'} number, not {brief(value)}.")
        if value < self.low or value > self.high or (self.above and value == self.low):
            upper = f" and at most {self.high:g}" if self.high < math.inf else ""
            lower = f"{'above' if self.above else 'at least'} {self.low:g}"
            raise BadValue(f"should be {lower}{upper}, not {brief(value)}.")
        return self.kind(value)


def _spell_option(options: tuple[str, ...], name: str) -> str:
    if name.lower() not in options:
        raise BadValue(f"cannot be {name}.", suggestion(name, options))
    return name.lower()


def one_of(options: tuple[str, ...], **fields: Any) -> Parameter:
    return Parameter(str, spell=partial(_spell_option, options), examples=options, **fields)


def as_number(value: Any) -> Any:
    """Converts a quoted number, because YAML 1.1 writers put quotes around 1e-5."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return value


def plain(value: Any) -> Any:
    """Accepts any finite JSON value."""
    non_finite: list[str] = []
    try:
        json.loads(canonical_json(value), parse_constant=non_finite.append)
        is_valid = "NaN" not in non_finite
    except TypeError:
        is_valid = False
    if not is_valid or value in (math.inf, -math.inf):
        raise BadValue(f"should be a finite number, text, true, false, null or a list of these, not {brief(value)}.")
    return value


def code(value: Any) -> str:
    """Accepts a reference to the user's code."""
    if not is_reference(value):
        raise BadValue(f"should name your code, as file.py:name or module:name, not {brief(value)}.")
    return value


def names(value: Any) -> list[str]:
    listed = as_list(value)
    if not listed or not all(isinstance(name, str) and name for name in listed):
        raise BadValue(f"should be a name or a list of names, not {brief(value)}.")
    return listed


def only_when(key: str, component: str, value: object) -> str:
    return f"Remove it, or limit it to the choices it suits: `{key}: {{..., when: {{{component}: {value}}}}}`."
