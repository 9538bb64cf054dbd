"""Reads the `params` section of a study file into a search space."""

import graphlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from hptune.config.parameters import BadValue, Parameter, as_number, plain
from hptune.config.space import Branch, Choices, Range, Space, canonical_json, match_spelling
from hptune.core.errors import InputError, Problem, ProblemList, brief, raise_problems, suggestion
from hptune.core.metrics import as_list

_RANGE_KEYS = ("low", "high", "log", "step", "type", "default", "when")

Place = Callable[[str], str]
"""Gives the file and line of a parameter."""
Branches = dict[str, list[Branch]]


def _entries(written: Any) -> list[dict[str, Any]]:
    if isinstance(written, dict):
        return [written]
    if isinstance(written, list) and written and all(isinstance(entry, dict) for entry in written):
        return written
    return [{"value": written}]


def in_branch_order(written: Any) -> list[dict[str, Any]]:
    """The entry without a condition stands for all other cases, so it goes last."""
    return sorted(_entries(written), key=lambda entry: not entry.get("when"))


def moves_a_bound(written: Any) -> bool:
    """One bound by itself moves that end of the recommended range."""
    return isinstance(written, dict) and set(written) in ({"low"}, {"high"})


def holds_search(params: Mapping[str, Any]) -> bool:
    return any("value" not in entry for written in params.values() for entry in _entries(written))


def with_range_type(written: Any, kind: str) -> Any:
    """A parameter as written, with `type` added to each range that has none."""
    if isinstance(written, list):
        return [with_range_type(entry, kind) for entry in written]
    return {"type": kind, **written} if isinstance(written, dict) and "low" in written else written


def parse_branches(params: Mapping[str, Any], declared: Mapping[str, Parameter], place: Place) -> Branches:
    """Parses each parameter by itself, which needs no data. Raises one InputError for all that are invalid."""
    branches: Branches = {}
    problems = ProblemList()
    for name, written in params.items():
        try:
            branches[name] = keyed([_branch(name, entry, declared) for entry in in_branch_order(written)])
        except ValueError as error:
            problems.add([_located(name, BadValue(*error.args), place)])
    with problems.collecting():
        _dependency_order(branches, place)
    problems.raise_if_any()
    return branches


def assemble_space(written: Branches, recommended: Mapping[str, Any], place: Place) -> Space:
    """`recommended` fills in what `written` leaves out, and gives the defaults trial its values."""
    branches = dict(written)
    for name, value in recommended.items():
        branches[name] = [with_default(branch, value) for branch in written.get(name, [])]
        if all(branch.when for branch in branches[name]):
            branches[name].append(Branch(name, Choices((value,)), searched=False))
    for name in branches:
        branches[name] = [replace(branch, when=_respelled(branch.when, branches)) for branch in branches[name]]
    order = _dependency_order(branches, place)
    problems = [(name, _condition_problem(branch, branches)) for name in branches for branch in branches[name]]
    raise_problems(_located(name, problem, place) for name, problem in problems if problem)
    space = Space(tuple(branch for name in order for branch in branches[name]))
    raise_problems(_located(name, problem, place) for name in written if (problem := _overlap_problem(space, name)))
    return space


def _located(name: str, problem: BadValue, place: Place) -> Problem:
    return Problem(place(name), f"params.{name} {problem.cause}", problem.fix)


def _dependency_order(branches: Branches, place: Place) -> list[str]:
    parents = {name: [parent for branch in branches[name] for parent in branch.when] for name in branches}
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        cause = f"the `when` conditions form a cycle: {' -> '.join(cycle)}."
        raise InputError(cause, "Remove one of them.", place=place(cycle[0])) from None


def _branch(name: str, entry: dict[str, Any], declared: Mapping[str, Parameter]) -> Branch:
    if "choices" in entry:
        allowed: tuple[str, ...] = ("choices", "default", "when")
    else:
        allowed = ("value", "when") if "value" in entry else _RANGE_KEYS
    if unknown := [key for key in entry if key not in allowed]:
        if ":" in str(unknown[0]):
            raise BadValue(f"has the key {unknown[0]}.", "Put a space after the colon.")
        options = allowed if "low" in entry or allowed is not _RANGE_KEYS else (*allowed, "choices", "value")
        raise BadValue(f"cannot have the key {unknown[0]} here.", suggestion(unknown[0], options))
    parameter = declared.get(name)
    convert = parameter.convert if parameter else plain
    when = _condition(entry.get("when", {}), declared)
    if "value" in entry:
        return Branch(name, Choices((convert(entry["value"]),)), False, when)
    if parameter and not parameter.searchable:
        raise BadValue("cannot be searched: trials are compared only if it is the same for all.", "Give one value.")
    domain = _choices(entry["choices"], convert) if "choices" in entry else _range(entry, parameter)
    if "default" not in entry:
        return Branch(name, domain, True, when)
    if (default := match_spelling(convert(entry["default"]), domain)) not in domain:
        cause = f"has the default {brief(entry['default'])}, outside its values ({domain})."
        raise BadValue(cause, "Change one of the two.")
    return Branch(name, domain, True, when, (default,))


def _choices(options: Any, convert: Callable[[Any], Any]) -> Choices:
    if not isinstance(options, list) or not options:
        raise BadValue("needs its choices as a list, such as `choices: [16, 32]`.")
    converted = [convert(option) for option in options]
    if len(set(map(canonical_json, converted))) < len(converted):
        raise BadValue("lists a choice twice.", "Remove the repeat.")
    return Choices(tuple(converted))


def _range(entry: dict[str, Any], parameter: Parameter | None) -> Range:
    if "low" not in entry or "high" not in entry:
        raise BadValue("needs both `low` and `high`, or `choices`.")
    if parameter and parameter.kind not in (int, float):
        cause = f"is {'a name' if parameter.kind is str else 'no number'}, so it has no range."
        raise BadValue(cause, "Use `choices`.")
    numbers = {key: as_number(entry[key]) for key in ("low", "high", "step") if key in entry}
    whole = all(isinstance(number, int) for number in numbers.values())
    kind = parameter.kind.__name__ if parameter else entry.get("type", "int" if whole else "float")
    if kind not in ("int", "float") or entry.get("type", kind) != kind:
        raise BadValue(f"cannot have `type: {entry['type']}`.", f"Use {kind if parameter else 'int or float'}.")
    number = Parameter(int if kind == "int" else float)
    bound = replace(parameter or number, optional=False)
    low, high, log = bound.convert(entry["low"]), bound.convert(entry["high"]), entry.get("log", False)
    step = number.convert(entry["step"]) if "step" in entry else None
    if not isinstance(log, bool):
        raise BadValue(f"needs `log: true` or `log: false`, not {brief(log)}.")
    if low > high:
        raise BadValue(f"has low ({low:g}) above high ({high:g}).", "Swap them.")
    if log and low <= 0:
        raise BadValue(f"is on a log scale, which cannot reach {low:g}.", "Raise `low` above 0, or remove `log`.")
    if step is not None:
        if step <= 0 or (log and (kind, step) != ("int", 1)):
            raise BadValue("needs a step above 0, and no `log` beside it.")
        if (low < high and step > (high - low) * (1 + 1e-9)) or (high - low) / step > 1e15:
            raise BadValue(f"has the step {step:g}, which does not fit from {low:g} to {high:g}.", "Change it.")
        high = number.kind(Decimal(str(high)) - (Decimal(str(high)) - Decimal(str(low))) % Decimal(str(step)))
    return Range(low, high, kind == "int", log, step)


def _condition(when: Any, declared: Mapping[str, Parameter]) -> dict[str, Choices]:
    if not isinstance(when, dict):
        raise BadValue("needs `when` as a mapping, such as `when: {optimizer: SGD}`.")
    converters = {parent: declared[parent].convert if parent in declared else plain for parent in when}
    return {parent: _choices(as_list(values), converters[parent]) for parent, values in when.items()}


def keyed(branches: list[Branch]) -> list[Branch]:
    """Gives each branch of one parameter its name in Optuna."""
    if len(branches) == 1:
        return [replace(branches[0], key=branches[0].name)]
    if sum(not branch.when for branch in branches) > 1:
        raise BadValue("lists several entries without `when`.", "Give each its own condition, or use `choices`.")
    return [replace(branch, key=f"{branch.name}[{branch.condition or 'otherwise'}]") for branch in branches]


def with_default(branch: Branch, value: Any) -> Branch:
    value = match_spelling(value, branch.domain)
    if branch.searched and not branch.default and value in branch.domain:
        return replace(branch, default=(value,))
    return branch


def _respelled(when: Mapping[str, Choices], branches: Branches) -> dict[str, Choices]:
    """The condition, with each value spelled as its parameter spells it."""

    def spell(parent: str, value: Any) -> Any:
        for branch in branches.get(parent, []):
            if (spelled := match_spelling(value, branch.domain)) in branch.domain:
                return spelled
        return value

    return {parent: Choices(tuple(spell(parent, value) for value in values)) for parent, values in when.items()}


def _condition_problem(branch: Branch, branches: Branches) -> BadValue | None:
    for parent, values in branch.when.items():
        if parent not in branches:
            cause = f"depends on {parent}, which is not a parameter of this study."
            return BadValue(cause, suggestion(parent, branches))
        domains = [other.domain for other in branches[parent]]
        if any(isinstance(domain, Range) and not domain.finite for domain in domains):
            cause = f"depends on {parent}, a continuous range that never equals a given value."
            return BadValue(cause, f"Give {parent} choices.")
        for value in values:
            if not any(value in domain for domain in domains):
                possible = "; ".join(map(str, domains))
                cause = f"applies when {parent} is {value}, which never happens ({parent}: {possible})."
                return BadValue(cause, "Change one of the two.")
    return None


def _overlap_problem(space: Space, name: str) -> BadValue | None:
    conditional = [branch for branch in space.branches if branch.name == name and branch.when]
    if not conditional:
        return None
    cases = list(space.cases(name))
    for first, second in itertools.combinations(conditional, 2):
        if any(first.applies(case) and second.applies(case) for case in cases):
            cause = f"has two entries that both apply ({first.condition}; {second.condition})."
            return BadValue(cause, "Make them exclusive.")
    for branch in conditional:
        if not any(map(branch.applies, cases)):
            return BadValue(f"applies when {branch.condition}, which never happens.", "Change the condition.")
    return None
