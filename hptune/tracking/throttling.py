"""Keeps an objective that reports thousands of times from filling the terminal."""

import time

from hptune.core.events import Evaluation
from hptune.tracking.observer import Tracker, Trackers

_SECONDS_BETWEEN_EVALUATIONS = 1.0


def throttled(display: Tracker) -> Tracker:
    """Forwards every call, but at most one evaluation each second."""
    next_time = 0.0

    def evaluation(evaluation: Evaluation) -> None:
        nonlocal next_time
        if (now := time.monotonic()) >= next_time:
            next_time = now + _SECONDS_BETWEEN_EVALUATIONS
            display.evaluation(evaluation)

    forwarder = Trackers([display])
    forwarder.evaluation = evaluation  # type: ignore[method-assign]
    return forwarder
