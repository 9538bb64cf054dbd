"""Under `model: auto`, decides which base model the next trial uses."""

import math
from collections.abc import Iterator

from hptune.config.space import Settings
from hptune.config.space_parser import moves_a_bound
from hptune.config.study import Study
from hptune.search.history import History
from hptune.search.records import TrialRecord

STARTING_POINT, FIRST_TRY = "starting point", "first try of its model"
"""The origins of trials. A starting point is a model before any training. A first try is never pruned."""
_TRAINING_COSTS = ("step_time", "trainable_parameters", "peak_memory")
_TRIALS_PER_STARTING_POINT = 3
_TIME_RATIO = 3
"""A model gets this many times as much time as the next best."""


class BaseModelOrder:
    def __init__(self, study: Study) -> None:
        assert study.shortlist
        self._study, self._shortlist = study, study.shortlist

    def starting_points(self) -> Iterator[Settings]:
        """Those of the best models that the budget of trials has room for, fastest first."""
        trials = self._study.spec.search.trials
        if trials == 1 or self._study.compares_by(*_TRAINING_COSTS):
            return
        best_first = [model for model in self._shortlist.scores if model in self._shortlist.first_tries]
        kept = best_first[: max(1, trials // _TRIALS_PER_STARTING_POINT)] if trials else best_first
        for model in filter(kept.__contains__, self._shortlist.first_tries):
            yield self._study.space.settings({"model": model, "epochs": 0})

    def next_first_try(self, history: History, seconds_left: float) -> Settings:
        """The recommended values of the model whose turn it is. Empty if none can finish a run in the time left."""
        if not (model := self._next_model(history, seconds_left)):
            return {}
        params = self._study.spec.params or {}
        written = {name for name, value in params.items() if name != "model" and not moves_a_bound(value)}
        return {name: value for name, value in self._shortlist.first_tries[model].items() if name not in written}

    def _next_model(self, history: History, seconds_left: float) -> str | None:
        """Each model is tried once. After that, better models get more of the time."""
        trials: dict[str, list[TrialRecord]] = {model: [] for model in self._shortlist.first_tries}
        for trial in history.current:
            trials[trial.settings["model"]].append(trial)
        run_seconds = {model: self._run_seconds(model, trials[model]) for model in trials}
        models = [model for model in trials if run_seconds[model] <= seconds_left or not history.best]
        for model in models:
            if not any(trial.trains for trial in trials[model]):
                return model

        def best_loss(model: str) -> float:
            values = [trial.value for trial in trials[model] if trial.value is not None]
            return min(map(self._study.metric.rank, values), default=math.inf)

        def seconds_spent(model: str) -> float:
            # A trial that fails at once, or has only just started, counts as a whole run.
            whole = [trial for trial in trials[model] if trial.trains and not trial.epochs]
            return sum(trial.seconds for trial in trials[model]) + len(whole) * run_seconds[model]

        ranked = sorted(models, key=best_loss)
        return min(ranked, key=lambda model: seconds_spent(model) * _TIME_RATIO ** ranked.index(model), default=None)

    def _run_seconds(self, model: str, trials: list[TrialRecord]) -> float:
        if not (timed := [trial for trial in trials if trial.epochs]):
            return self._shortlist.run_seconds[model]
        return (
            sum(trial.seconds for trial in timed) / sum(trial.epochs for trial in timed) * timed[-1].settings["epochs"]
        )
