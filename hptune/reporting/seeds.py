"""Compares settings that were each trained on the same fresh seeds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from hptune.core.metrics import Metric

Runs = Sequence[float | None]
"""One score for each seed, or None where the run failed."""

_SIGNIFICANCE = 0.05
_ROUNDING = 1e-6
"""Relative. Two runs with the same seed can differ by this much, because threads add fp32 numbers in any order."""


def _same(a: float | None, b: float | None) -> bool:
    """A failed run is no evidence that the seed made a difference."""
    return a is None or b is None or math.isclose(a, b, rel_tol=_ROUNDING)


def _distinct_seeds(runs: Mapping[int, Runs]) -> list[int]:
    """The seeds' positions, without those that only repeat an earlier seed's scores."""
    by_seed = list(zip(*runs.values(), strict=True))
    distinct: list[int] = []
    # The seeds with the fewest failures go first, so that they are the ones kept.
    for seed in sorted(range(len(by_seed)), key=lambda seed: by_seed[seed].count(None)):
        if not any(all(map(_same, by_seed[seed], by_seed[other])) for other in distinct):
            distinct.append(seed)
    return distinct


def compare_over_seeds(
    runs: Mapping[int, Runs], finalists: Sequence[int], defaults: int | None, metric: Metric, own_code: bool = False
) -> dict[str, Any]:
    """The trial with the fewest failed runs wins, and among those the one with the best mean.

    If `own_code` gives a trial the same score on every seed, it may ignore the seed. The reruns then only repeat the
    luck that made the trial a finalist, so it cannot win or be called better.
    """
    scores = {number: [score for score in runs[number] if score is not None] for number in runs}
    ranked = [number for number in runs if scores[number]]
    ranked.sort(key=lambda number: (-len(scores[number]), metric.rank(fmean(scores[number])), number != defaults))
    seeds = _distinct_seeds(runs)
    constant = {number for number, own in scores.items() if len(own) > 1 and _same(min(own), max(own))}
    untested = constant if own_code or len(seeds) == 1 else set()

    def gains(ours: int, theirs: int) -> list[float]:
        pairs = ((runs[ours][seed], runs[theirs][seed]) for seed in seeds)
        return [metric.rank(b - a) for a, b in pairs if a is not None and b is not None]

    def smallest_step(*numbers: int) -> float:
        neighbours = (pair for number in numbers for pair in itertools.pairwise(sorted(scores[number])))
        return min((b - a for a, b in neighbours if not _same(a, b)), default=math.inf)

    def beats(ours: int, theirs: int) -> bool:
        """A one-sided paired t-test, with Bonferroni's correction for the tests that could have been made."""
        from scipy.special import stdtrit

        paired, level = gains(ours, theirs), _SIGNIFICANCE / (len(runs) - 1)
        if (count := len(paired)) < 2:
            return False
        # A metric that moves in steps, such as accuracy, can give equal gains by chance. That is no certainty.
        spread = smallest_step(ours, theirs) if _same(min(paired), max(paired)) else stdev(paired)
        return bool(fmean(paired) > stdtrit(count - 1, 1 - level) * spread / math.sqrt(count))

    def against_defaults(number: int) -> str | None:
        if defaults is None or number == defaults or len(gains(number, defaults)) < 2:
            return None
        ahead = number if fmean(gains(number, defaults)) > 0 else defaults
        if ahead in untested or {number, defaults} <= constant:
            return None
        if beats(defaults, number):
            return "worse"
        as_reliable = len(scores[number]) >= len(scores[defaults])
        return "better" if as_reliable and beats(number, defaults) else "tie"

    winner = ranked[0] if ranked and ranked[0] not in untested else None

    def is_tied(number: int) -> bool:
        if winner is None or number == winner:
            return False
        return len(scores[number]) == len(scores[winner]) and not beats(winner, number)

    def entry(number: int) -> dict[str, Any]:
        count = len(scores[number])
        return {
            "number": number,
            "mean": fmean(scores[number]) if count else None,
            "std": stdev(scores[number]) if count > 1 else None,
            "scores": list(runs[number]),
            "tied": is_tied(number),
            "against_defaults": against_defaults(number),
            "untested": number in untested,
        }

    # The result of the winner, or of the runner-up when the defaults win.
    outcome = next((against_defaults(number) for number in ranked if number != defaults), None)
    return {
        "winner": winner,
        "against_defaults": None if winner is None else outcome,
        "distinct_seeds": len(seeds),
        "finalists": list(map(entry, finalists)),
        "defaults": None if defaults is None else entry(defaults),
    }
