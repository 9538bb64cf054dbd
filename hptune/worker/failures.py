"""Notices when trials keep failing in the same way, so that a broken study or machine does not use up the budget."""

import re

from hptune.search.history import History
from hptune.search.records import State, TrialRecord

_FIRST_TRIALS = 4
_SHORTEST_STREAK = 5
_BY_CHANCE = 0.001


def _kind(trial: TrialRecord) -> str | None:
    """A failure's reason without its numbers, or None for a trial that has not failed."""
    return re.sub(r"0x\w+|[-+]?\d[\d.e+-]*", "#", trial.reason or "") if trial.state == State.FAILED else None


class FailureWatch:
    def __init__(self, history: History) -> None:
        self._history = history
        # Failures from before this run may have been mended since.
        self._earlier = history.trials.keys() - history.unfinished.keys()
        self._streak = 0
        self._streak_of: tuple[str | None, set[int]] = None, set()

    def reset(self) -> None:
        self._streak = 0

    def reason_to_stop(self, failed: TrialRecord) -> str | None:
        """Call after each failure of this worker, with the history up to date."""
        trials = self._history.current
        scored = {trial.number for trial in trials if trial.value is not None}
        # By number, not by who ends first: beside other workers, a quick failure overtakes a slow success.
        first = [_kind(trial) for trial in trials if trial.number not in self._earlier][:_FIRST_TRIALS]
        if not scored and len(first) == _FIRST_TRIALS and len(set(first)) == 1 and first[0] is not None:
            return f"The first {_FIRST_TRIALS} trials all failed alike"
        if failed.retry_of is not None and failed.in_search:
            # These settings are known to have failed before.
            return None

        kind, scored_before = self._streak_of
        goes_on = kind == _kind(failed) and scored <= scored_before
        self._streak, self._streak_of = self._streak + 1 if goes_on else 1, (_kind(failed), scored)
        if self._streak < _SHORTEST_STREAK or (not scored and self._history.unfinished):
            return None
        # Where part of the space always fails, a streak can be bad luck. The more often that has happened, and the
        # longer the study, the longer a streak it takes.
        before = [_kind(trial) for trial in trials if trial.number <= max(scored, default=-1)]
        rate = (before.count(_kind(failed)) + 1) / (len(before) + 2)
        if rate**self._streak * max(len(before), 1) < _BY_CHANCE:
            return f"{self._streak} trials in a row failed alike"
        return None
