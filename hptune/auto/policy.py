"""The search policy of `model: auto`: starting points, then a first try of each model, then the sampler."""

import math
from collections.abc import Iterator

from hptune.auto.shortlist import Shortlist
from hptune.config.space import Settings
from hptune.config.space_parser import moves_a_bound
from hptune.config.study import Study
from hptune.search.decisions import Agenda, Decision, NoTrial, Proposal
from hptune.search.history import History
from hptune.search.policy import SearchPolicy
from hptune.search.promotion import PromotionRules, Standings
from hptune.search.records import TrialKind, TrialRecord

_TRAINING_COSTS = ("step_time", "trainable_parameters", "peak_memory")
_TRIALS_PER_STARTING_POINT = 3
_TIME_RATIO = 3
"""A model gets this many times as much time as the next best."""


class AutoPolicy(SearchPolicy):
    tries_untuned_models = True
    default_rules = PromotionRules(disk="1GB")

    def __init__(self, study: Study, history: History) -> None:
        super().__init__(study, history)
        self._shortlist = Shortlist(**study.screening or {})

    def propose(self, agenda: Agenda) -> Proposal | NoTrial:
        space = self.study.space
        if settings := next(filter(self.sampler.is_new, self._starting_points()), None):
            return Proposal(settings, kind=TrialKind.STARTING_POINT, origin="starting point")
        if not (recommended := self.next_recommendation(agenda.budget.seconds)):
            return NoTrial.TIME
        settings = space.completed(recommended, lambda branch: branch.domain.fallback)
        if not self.sampler.is_new(settings):
            return self.sampler.propose(agenda, recommended)
        if settings == space.defaults():
            return Proposal(settings, defaults=True)
        return Proposal(settings, prunable=False, origin="first try of its model")

    def seconds_to_start(self, standings: Standings) -> float:
        """No minimum: runs differ in length, and `propose` picks a model that has time to finish."""
        return -math.inf

    def decide_at_time_limit(self, trial: TrialRecord) -> Decision:
        """There are few runs, so one that leads ends there and can be exported. Some of the folds are no score."""
        if trial.retry_of is None and not self.study.spec.search.folds and self.history.beats_best(trial):
            return Decision.COMPLETE
        return super().decide_at_time_limit(trial)

    def _starting_points(self) -> Iterator[Settings]:
        """The settings that score the best models untrained, fastest first, as far as `search.trials` has room."""
        trials = self.study.spec.search.trials
        if trials == 1 or self.study.compares_by(*_TRAINING_COSTS):
            return
        best_first = [model for model in self._shortlist.scores if model in self._shortlist.first_tries]
        kept = best_first[: max(1, trials // _TRIALS_PER_STARTING_POINT)] if trials else best_first
        for model in filter(kept.__contains__, self._shortlist.first_tries):
            yield self.study.space.settings({"model": model, "epochs": 0})

    def next_recommendation(self, seconds_left: float) -> Settings:
        """The recommended values of the model whose turn it is. Empty if none can finish a run in the time left."""
        if not (model := self._next_model(seconds_left)):
            return {}
        params = self.study.spec.params or {}
        written = {name for name, value in params.items() if name != "model" and not moves_a_bound(value)}
        return {name: value for name, value in self._shortlist.first_tries[model].items() if name not in written}

    def _next_model(self, seconds_left: float) -> str | None:
        """Each model is tried once. After that, better models get more of the time."""
        trials: dict[str, list[TrialRecord]] = {model: [] for model in self._shortlist.first_tries}
        for trial in self.history.current:
            trials[trial.settings["model"]].append(trial)
        run_seconds = {model: self._run_seconds(model, trials[model]) for model in trials}
        models = [model for model in trials if run_seconds[model] <= seconds_left or not self.history.best]
        for model in models:
            if not any(trial.trains for trial in trials[model]):
                return model

        def best_loss(model: str) -> float:
            values = [trial.value for trial in trials[model] if trial.value is not None]
            return min(map(self.study.metric.rank, values), default=math.inf)

        def seconds_spent(model: str) -> float:
            # A trial that fails at once, or has only just started, counts as a whole run.
            whole = [trial for trial in trials[model] if trial.trains and not trial.epochs]
            return sum(trial.seconds for trial in trials[model]) + len(whole) * run_seconds[model]

        ranked = sorted(models, key=best_loss)
        return min(ranked, key=lambda model: seconds_spent(model) * _TIME_RATIO ** ranked.index(model), default=None)

    def _run_seconds(self, model: str, trials: list[TrialRecord]) -> float:
        if not (timed := [trial for trial in trials if trial.epochs]):
            return self._shortlist.run_seconds[model]
        pace = sum(trial.seconds for trial in timed) / sum(trial.epochs for trial in timed)
        return pace * self.study.planned_epochs(timed[-1].settings)
