"""The `parameters` of a W&B sweep."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

_SIGMAS = 3
"""How many standard deviations of a normal distribution the range covers on each side."""
_FINE_STEPS = 100
_YAML_SWITCHES = ("yes", "no", "on", "off")


def flatten(parameters: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, written in parameters.items():
        if isinstance(written, dict) and isinstance(written.get("parameters"), dict):
            yield from flatten(written["parameters"], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", written


def convert(written: Any, notes: list[str], as_json: bool) -> Any:
    """A parameter in hptune's form. Adds any difference to `notes`, and raises ValueError if it cannot convert.

    With `as_json`, the program reads its values as JSON and not as arguments.
    """
    if not isinstance(written, dict):
        raise ValueError("it has no value, values or distribution")
    notes += [f"its {key} is not used" for key in written if key not in ("distribution", *_used_keys(written))]
    listed = written.get("values") if isinstance(written.get("values"), list) else [written.get("value")]
    for text in (value for value in listed or () if isinstance(value, str)):
        if text.lower() in _YAML_SWITCHES:
            notes.append(f"{text} is passed as that word. If it means true or false, write that")
        elif "${" in text:
            notes.append(f"hptune fills {text} in from the environment")
    if "value" in written:
        value = written["value"] if as_json else _as_passed(written["value"])
        return {"value": value} if isinstance(value, list | dict) else value
    if "values" in written:
        if not isinstance(written["values"], list):
            raise ValueError("its values are not a list")
        values = written["values"] if as_json else map(_as_passed, written["values"])
        choices = list({repr(value): value for value in values}.values())
        if "probabilities" in written or len(choices) < len(written["values"]):
            notes.append("its values are not weighted")
        return {"choices": choices}
    try:
        return _range(written, notes)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, ArithmeticError):
        raise ValueError("its bounds are not usable numbers") from None


def _used_keys(written: Mapping[str, Any]) -> list[str]:
    if "value" in written or "values" in written:
        return ["value"] if "value" in written else ["values", "probabilities"]
    name = str(written.get("distribution"))
    step = ["q"] if name.startswith("q_") else []
    if "normal" in name:
        return ["mu", "sigma", *step]
    return ["a", "b", *step] if "beta" in name else ["min", "max", *step]


def _as_passed(value: Any) -> Any:
    """W&B writes values as Python prints them, and hptune as JSON. As text, they reach the program unchanged."""
    return str(value) if value is None or isinstance(value, bool | list | dict) else value


def _range(written: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    integers = all(type(written.get(key)) is int for key in ("min", "max"))
    distribution = str(written.get("distribution") or ("int_uniform" if integers else "uniform"))
    name = distribution.removeprefix("q_")
    if name in ("normal", "log_normal"):
        mean, deviation = written.get("mu", 0.0), written.get("sigma", 1.0)
        low, high = mean - _SIGMAS * deviation, mean + _SIGMAS * deviation
        notes.append(f"{distribution} became a range of {_SIGMAS} sigma to each side")
    elif name == "beta":
        low, high = 0.0, 1.0
        notes.append(f"{distribution} became an even range")
    elif name.removesuffix("_values") in ("int_uniform", "uniform", "log_uniform", "inv_log_uniform"):
        low, high = written["min"], written["max"]
    else:
        raise ValueError(f"the distribution {distribution} is unknown")
    if name == "int_uniform":
        return {"low": int(low), "high": int(high)}
    if name == "inv_log_uniform":
        low, high = -high, -low
    low, high = float(low), float(high)
    if "log" in name and not name.endswith("_values"):
        like_values = name == "log_uniform" and 0 < low < high <= 1
        low, high = (float(f"{math.exp(exponent):.12g}") for exponent in (low, high))
        if like_values:
            note = f"its bounds are exponents, as in W&B, so it runs from {low:.6g} to {high:.6g}."
            notes.append(f"{note} For the values as typed, use log_uniform_values")
    if name == distribution:
        return {"low": low, "high": high, **({"log": True} if "log" in name else {})}
    return _quantized(low, high, written.get("q", 1), "log" in name, notes)


def _quantized(low: float, high: float, q: float, log: bool, notes: list[str]) -> dict[str, Any]:
    """W&B rounds a draw to the nearest multiple of q."""
    kind = int if q == int(q) else float
    first, last = (round(bound / q) for bound in (low, high))
    if log and q == 1 and first > 0:
        return {"low": first, "high": last, "log": True}
    if log and low > 0 and last - first > _FINE_STEPS:
        notes.append(f"it is not rounded to steps of {q:g}, because a range cannot have both steps and a log scale")
        if kind is int:
            low, high = max(1, round(low)), round(high)
        return {"low": low, "high": high, "log": True}
    if log:
        notes.append(f"its steps of {q:g} are searched evenly, because a range cannot have both steps and a log scale")
    low, high = (kind(float(f"{multiple * q:.12g}")) for multiple in (first, last))
    return {"low": low, "high": high, "step": kind(q)}
