"""Turns an objective's choices and user attributes into JSON values, since Optuna lets them be any object."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hptune.config.space import canonical_json
from hptune.core.errors import shortened

_MAX_DESCRIPTION_LENGTH = 200


def plain(value: Any) -> Any:
    """A tuple or an array becomes a list. Any other object is described by a text that is the same in every process."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        # str() would give the name of an enum's member, and not its value.
        return "".join(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {str(key): plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=canonical_json)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__qualname__} object"
    return shortened(re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(value).split())), _MAX_DESCRIPTION_LENGTH)


def plain_choices(choices: Sequence[Any]) -> tuple[Any, ...]:
    """One JSON value for each choice. Different objects that are described alike are told apart by their position."""
    options = [_finite(plain(choice)) for choice in choices]
    counts = Counter(map(canonical_json, options))
    for index, (choice, option) in enumerate(zip(choices, options, strict=True)):
        is_scalar = choice is None or isinstance(choice, int | float | str)
        if counts[canonical_json(option)] > 1 and not is_scalar:
            options[index] = f"{option} #{index}"
    return tuple(options)


def _finite(value: Any) -> Any:
    """The databases store no infinity and no NaN as JSON."""
    if isinstance(value, dict):
        return {key: _finite(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_finite(child) for child in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
