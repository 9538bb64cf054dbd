"""What is stored of an objective that suggests its own parameters, and how a value that is given to it must fit."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hptune.config.space import Branch, Choices, Range, canonical_json, match_spelling
from hptune.core.errors import TrialFailed

# These are keys of a trial's memo.
GIVEN = "hptune:given"
"""Values that the trial must take: from `try_first`, or from the trial that it repeats."""
PLANNED = "hptune:planned"
"""Values that it takes if they are within what it asks for: the sampler's joint draw, or an earlier study's."""
DOMAINS = "hptune:domains"
"""The range or the choices that each value was suggested from."""
USER_ATTRS = "hptune:user_attrs"
SYSTEM_ATTRS = "hptune:system_attrs"
"""Those that the objective has set through `trial.storage`."""
CONSTRAINTS = "hptune:constraints"


def domain_as_json(domain: Choices | Range) -> dict[str, Any]:
    return {"choices": list(domain)} if isinstance(domain, Choices) else {"range": vars(domain)}


def domain_from_json(entry: Mapping[str, Any]) -> Choices | Range:
    return Choices(tuple(entry["choices"])) if "choices" in entry else Range(**entry["range"])


class OutOfDomain(Exception):
    pass


def coerce_to_domain(value: Any, domain: Choices | Range) -> Any:
    """The value as the domain spells it. Raises OutOfDomain if the domain does not hold it."""
    if isinstance(domain, Choices):
        if (spelled := match_spelling(value, domain)) in domain:
            return spelled
        for option in domain:
            # Optuna knows a choice such as a list by its JSON.
            if json.dumps(option) == value:
                return option
    elif _is_number(value) and domain.low <= value <= domain.high:
        snapped = domain.snap(value)
        if math.isclose(snapped, value, abs_tol=1e-9 * (domain.step or 1)):
            return snapped
    raise OutOfDomain


def outside_range(value: Any, branch: Branch) -> float:
    """As in Optuna, a given number is used even if it is outside its range. Any other value fails the trial."""
    domain = branch.domain
    if isinstance(domain, Range) and _is_number(value) and (value > 0 or not domain.log):
        if not domain.integer:
            return float(value)
        if value == int(value):
            return int(value)
    raise TrialFailed(f"it is given {branch.name}={canonical_json(value)}, but the objective suggests from {domain}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def require_same_kind(known: Choices | Range, domain: Choices | Range) -> None:
    """Optuna lets a name's bounds and step differ between trials, and nothing else."""
    if isinstance(known, Range) and isinstance(domain, Range):
        same = (known.integer, known.log) == (domain.integer, domain.log)
    else:
        same = canonical_json(domain_as_json(known)) == canonical_json(domain_as_json(domain))
    if not same:
        cause = f"other trials suggest it from {known}, and only a range's bounds may differ."
        raise ValueError(f"{cause} Give it another name, or start the study afresh.")


def widened_outline(outline: list[dict[str, Any]], branch: Branch) -> list[dict[str, Any]]:
    """The study's outline has one entry for each name, whose range spans all that the name was suggested from."""
    entries = {entry["name"]: entry for entry in outline}
    domain = branch.domain
    if branch.name in entries:
        require_same_kind(known := domain_from_json(entries[branch.name]), domain)
        if isinstance(known, Range) and isinstance(domain, Range):
            step = domain.step if (domain.step, domain.low) == (known.step, known.low) else None
            domain = replace(domain, low=min(known.low, domain.low), high=max(known.high, domain.high), step=step)
    entries[branch.name] = {"name": branch.name, "when": {}, **domain_as_json(domain)}
    return list(entries.values())
