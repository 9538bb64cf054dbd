"""Decides from their names what the arguments of a user's metric or loss receive."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from hptune.core.errors import InputError

_PATTERNS = {
    "probabilities": r"prob|score",
    "predictions": r"pred|hyp|out|hat|guess|generated",
    "targets": r"tru|actual|expect|gold|ref|target|label|^y$",
}
"""The first match counts, so `predicted_labels` are predictions."""
_TRUTH_WORD = r"\b(y?true|truths?|gt|gold|expected|refs?|references?|targets?)\b"
_PREDICTION_WORD = r"\b(y?pred\w*|hyp\w*|y?hat|guess\w*|generated)\b"


def required_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    arguments = inspect.signature(function).parameters.values()
    named = [argument for argument in arguments if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)]
    return [argument for argument in named if argument.default is argument.empty]


def argument_roles(function: Callable[..., Any], reference: str, available: Sequence[str]) -> dict[str, str]:
    """Maps each required argument to a different one of `available`, or raises InputError.

    An argument whose name says nothing takes whichever of the first two of `available` is still unused.
    """
    names = [argument.name for argument in required_arguments(function)]
    roles = {name: role for name in names if (role := _role(name, available))}

    def error(cause: str) -> InputError:
        return InputError(cause, f"Name each argument after what it takes: {', '.join(available)}.", place=reference)

    if "targets" in available and (truth := _ground_truth_argument(names)):
        others = [name for name, role in roles.items() if role == "targets" and name != truth]
        if not others:
            roles[truth] = "targets"
        elif roles.get(truth) == "predictions":
            raise error(f"its arguments {truth} and {others[0]} could both be the targets.")
        elif roles.get(truth) != "probabilities" and len(names) == 2 and re.search("label|^y$", others[0].lower()):
            roles = {truth: "targets", others[0]: "predictions"}
        else:
            roles.setdefault(truth, "targets")

    for role in available:
        if len(same := [name for name in names if roles.get(name) == role]) > 1:
            raise error(f"its arguments {' and '.join(same)} would get the same {role}.")

    unnamed = [name for name in names if name not in roles]
    unused = [role for role in available[:2] if role not in roles.values()]
    if len(unnamed) > len(unused):
        raise error(f"there is nothing to pass as its argument {unnamed[len(unused)]}.")
    if "probabilities" in roles.values() and 0 < len(unnamed) < len(unused):
        raise error(f"its argument {unnamed[0]} could be the predictions or the targets.")
    return roles | dict(zip(unnamed, unused, strict=False))


def takes_targets_first(function: Callable[..., Any]) -> bool:
    """Whether a function of outputs and targets has them the other way round, as in `loss(y_true, y_pred)`."""
    try:
        first, second, *_ = inspect.signature(function).parameters
    except ValueError:
        return False
    first_is_target = _names_ground_truth(first) or _role(first, list(_PATTERNS)) == "targets"
    second_is_output = _has_word(second, _PREDICTION_WORD) or _has_word(second, r"\b(out|output|logit|score|prob)s?\b")
    return first_is_target and second_is_output and not _names_ground_truth(second)


def _role(name: str, available: Sequence[str]) -> str | None:
    if name in available:
        return name
    matches = (role for role, pattern in _PATTERNS.items() if role in available and re.search(pattern, name.lower()))
    return next(matches, None)


def _ground_truth_argument(names: Sequence[str]) -> str | None:
    """The one name that is marked as the ground truth, whatever else it holds: `true_scores`, `target_output`."""
    marked = [name for name in names if _names_ground_truth(name)]
    # "Actual" is the truth beside "predicted", but the model's output beside "expected".
    if not marked and any(_has_word(name, _PREDICTION_WORD) for name in names):
        marked = [name for name in names if _has_word(name, r"\bactuals?\b")]
    return marked[0] if len(marked) == 1 else None


def _names_ground_truth(name: str) -> bool:
    return _has_word(name, _TRUTH_WORD) and not _has_word(name, _PREDICTION_WORD)


def _has_word(name: str, pattern: str) -> bool:
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(re.search(pattern, words))
