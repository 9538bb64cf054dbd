"""How numbers, times and settings are written for people."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e5 else f"{value:.3e}"


def value(setting: Any) -> str:
    if isinstance(setting, float):
        return f"{setting:.3g}"
    return setting if isinstance(setting, str) else json.dumps(setting)


def settings(named: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value(setting)}" for name, setting in named.items())


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def location(place: str) -> str:
    """A path from the current folder, when it lies inside it."""
    return os.path.relpath(place) if "://" not in place and Path(place).is_relative_to(Path.cwd()) else place
