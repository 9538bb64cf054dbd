"""Chooses a new trial's settings, never the same ones twice."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.pruners import NopPruner
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Settings, canonical
from hptune.config.study import Study
from hptune.search.history import History
from hptune.search.methods import make_sampler, quiet_optuna
from hptune.search.records import State, TrialRecord
from hptune.search.view import OPTUNA_STATES, Encodings, View, frozen

_OWN_DRAWS = 3
_RANDOM_DRAWS = 20


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    memo: dict[str, Any]
    defaults: bool = False


class Proposer:
    def __init__(self, study: Study) -> None:
        self._study, self._space = study, study.space
        self._method = study.spec.search.sampler
        self.encodings = Encodings(study.space)
        self._seen: dict[int, FrozenTrial] = {}

    def propose(self, history: History, study_memo: dict[str, Any]) -> Proposal | None:
        """None when every point of the space has been tried. Samplers may note things in `study_memo`."""
        if not history.trials and self._space.has_defaults:
            return Proposal(self._space.defaults(), {}, defaults=True)
        past = self._past(history)
        for draw in range(_OWN_DRAWS + _RANDOM_DRAWS):
            with quiet_optuna():
                proposal = self._draw(self._sampler(len(past), draw), past, study_memo)
            if self._is_new(proposal.settings, history):
                return proposal
        points = self._space.grid(np.random.default_rng([self._study.spec.search.seed, len(past)]).random)
        return next((Proposal(point, {}) for point in points if self._is_new(point, history)), None)

    def _is_new(self, settings: Settings, history: History) -> bool:
        return canonical(self._space.params(settings)) not in history.tried

    def _sampler(self, number: int, draw: int) -> BaseSampler:
        """Seeded by the trial's number, so that a restart or a second worker does not replay the same draws."""
        seed = self._method.arguments.get("seed", self._study.spec.search.seed)
        own = int(np.random.SeedSequence([seed, number, draw]).generate_state(1)[0])
        if draw >= _OWN_DRAWS:
            return RandomSampler(own)
        if self._method.name == "qmc":
            # One sequence serves the whole study. Only conditional parameters are drawn beside it.
            return make_sampler(self._method, seed, independent_sampler=RandomSampler(own))
        return make_sampler(self._method, own)

    def _draw(self, sampler: BaseSampler, past: list[FrozenTrial], study_memo: dict[str, Any]) -> Proposal:
        subject = frozen(len(past), TrialState.RUNNING)
        study = View([*past, subject], subject, study_memo).as_study(self._study, sampler, NopPruner())
        trial = optuna.Trial(study, subject.number)
        settings = self._space.assign(lambda branch: self.encodings[branch.key].suggest(trial))
        # TPE notes its draw for other workers to see before it is stored; here it is stored at once.
        return Proposal(
            settings, {key: value for key, value in subject.system_attrs.items() if not key.startswith("tpe:")}
        )

    def _past(self, history: History) -> list[FrozenTrial]:
        past = []
        for place, trial in enumerate(history.trials.values()):
            shown = self._seen.get(place) or self._shown(place, trial, history.curves[trial.number])
            if trial.finished:
                self._seen[place] = shown
            past.append(shown)
        return past if self._method.name == "tpe" else self._with_failures_as_worst(past)

    def _shown(self, place: int, trial: TrialRecord, curve: dict[int, float]) -> FrozenTrial:
        if not all(trial.settings[branch.name] in branch.domain for branch in self._space.active(trial.settings)):
            # The bounds have moved away from this trial. Samplers pass over failed ones.
            return frozen(place, TrialState.FAIL)
        state = OPTUNA_STATES[State(trial.state)] if trial.finished else TrialState.RUNNING
        if state is TrialState.FAIL:
            # TPE ranks a trial that was pruned before any report below all others, and so learns to avoid it.
            state, curve = TrialState.PRUNED, {}
        params, distributions = self.encodings.in_optuna(trial.settings)
        value = trial.value if trial.finished else None
        fields = {"params": params, "distributions": distributions, "system_attrs": trial.memo}
        return frozen(place, state, value=value, intermediate_values=curve, **fields)

    def _with_failures_as_worst(self, past: list[FrozenTrial]) -> list[FrozenTrial]:
        """The other samplers learn from complete trials only, so pruned and failed ones are shown as such."""
        values = [trial.value for trial in past if trial.value is not None]
        if not values:
            return past
        worst = max(values, key=self._study.metric.rank)
        for place, trial in enumerate(past):
            if trial.state is TrialState.PRUNED:
                shown = past[place] = copy.copy(trial)
                shown.state, shown.values = TrialState.COMPLETE, [worst if trial.value is None else trial.value]
        return past
