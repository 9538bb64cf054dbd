"""What earlier releases recorded, and how today's output is compared with it."""

import json
import math
from pathlib import Path

ACROSS_CPUS = 1e-3
"""Relative. Other kernels round differently; a lost optimizer state or another batch order moves a loss far more."""

PROSE = {"summary", "advice", "warning", "notices", "reason"}
"""Keys whose wording may improve."""


def folder(release):
    return Path(__file__).with_name(f"release_{release}")


def load(release, name):
    return json.loads((folder(release) / f"{name}.json").read_text())


def curve(trial, metric):
    return [evaluation["metrics"][metric] for evaluation in trial["evaluations"]]


def differences(old, new, varying=(), tolerance=1e-9, place="$"):
    """Where `new` breaks a program written against `old`. New keys are allowed, and `varying` keys keep only a type."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{place}.{key} is gone"
            elif key in PROSE or key in varying:
                yield from _type_differences(value, new[key], f"{place}.{key}")
            else:
                yield from differences(value, new[key], varying, tolerance, f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from differences(old_item, new_item, varying, tolerance, f"{place}[{index}]")
    elif _json_type(old) == _json_type(new) == "number":
        if not math.isclose(old, new, rel_tol=tolerance):
            yield f"{place} was {old} and is {new}"
    elif old != new or type(old) is not type(new):
        yield f"{place} was {old!r} and is {new!r}"


def _type_differences(old, new, place):
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from _type_differences(value, new[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(old, list) and isinstance(new, list):
        for old_item, new_item in zip(old, new, strict=False):
            yield from _type_differences(old_item, new_item, f"{place}[]")
    elif old is not None and _json_type(old) != _json_type(new):
        yield f"{place} was a {_json_type(old)} and is {new!r}"


def _json_type(value):
    return "number" if type(value) in (int, float) else type(value).__name__
