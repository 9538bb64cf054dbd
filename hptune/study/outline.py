"""A search space as plain data. It is stored with the study, so that reports do not need the study file."""

import json
import math
from typing import Any

from hptune.config.space import Branch, Choices, Range
from hptune.config.space_parser import in_branch_order
from hptune.config.study import Study


def outline(study: Study) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for branch in study.space.searched:
        entry = {"name": branch.name, "when": {name: list(values) for name, values in branch.when.items()}}
        if isinstance(domain := branch.domain, Choices):
            entries.append({**entry, "choices": list(domain)})
        else:
            entries.append({**entry, "range": vars(domain), "wider": _wider(study, branch, domain)})
    return entries


def branches(entries: list[dict[str, Any]]) -> list[Branch]:
    stored = []
    for entry in entries:
        domain = Choices(tuple(entry["choices"])) if "choices" in entry else Range(**entry["range"])
        when = {name: Choices(tuple(values)) for name, values in entry["when"].items()}
        stored.append(Branch(entry["name"], domain, True, when))
    return stored


def _limits(domain: Range) -> tuple[float, float]:
    """Guesses the limits of an undeclared parameter: a range within 0 and 1 is a fraction, and one from 1 a count."""
    if domain.low < 0:
        return -math.inf, math.inf
    return 1 if domain.integer and domain.low >= 1 else 0, 1 if domain.low < domain.high <= 1 else math.inf


def _wider(study: Study, branch: Branch, domain: Range) -> dict[str, str]:
    """For each end of the range that can move outwards, the `--set` that moves it."""
    declared, assignments = study.task.parameters.get(branch.name), dict[str, str]()
    if declared and declared.limited_by_model:
        return assignments
    written = (study.spec.params or {}).get(branch.name)
    # Writing out the second end would replace the recommended space by this one range.
    ends = set(written) if isinstance(written, dict) and len(written) == 1 else {"low", "high"}
    lowest, highest = (declared.low, declared.high) if declared else _limits(domain)
    for end, share in (("low", -0.5), ("high", 1.5)):
        value = min(max(domain.along(share), lowest), highest)
        if not declared and value == highest == 1 and domain.high < 1:
            value = (1 + domain.high) / 2
        if not domain.step or domain.integer:
            value = int(value) if domain.integer else float(f"{value:.3g}")
        allowed = value > lowest or not (domain.log or (declared and declared.above))
        if allowed and end in ends and not domain.low <= value <= domain.high:
            assignments[end] = _assignment(study, branch, written, end, value)
    return assignments


def _assignment(study: Study, branch: Branch, written: Any, end: str, value: float) -> str:
    if not isinstance(written, list):
        return f"params.{branch.name}.{end}={value}"
    ranges = [entry for entry in in_branch_order(written) if "value" not in entry]
    moved = ranges[[other for other in study.space.searched if other.name == branch.name].index(branch)]
    entries = [entry | {end: value} if entry is moved else entry for entry in written]
    return f"params.{branch.name}={json.dumps(entries)}"
