"""Samples for an objective whose space shows only as it runs.

The parameters that all earlier trials share are drawn together when a trial is created, and stored with it. Any other
is drawn when the objective asks for it. Optuna's samplers divide their work in the same way.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import optuna
from optuna.pruners import NopPruner
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from hptune.config.space import Branch, Choices, Range, canonical_json
from hptune.config.study import Study
from hptune.search.decisions import Agenda, Proposal
from hptune.search.history import History
from hptune.search.methods import quiet_optuna
from hptune.search.past import Past
from hptune.search.records import State, TrialRecord
from hptune.search.sampling import TRY_FIRST, draw_seed, seeded_sampler, untried_listed
from hptune.search.suggestions import (
    CONSTRAINTS,
    DOMAINS,
    GIVEN,
    PLANNED,
    OutOfDomain,
    coerce_to_domain,
    domain_as_json,
    domain_from_json,
    require_same_kind,
)
from hptune.search.view import Encoding, StudyView, frozen_trial


class DynamicSampler:
    def __init__(self, study: Study, history: History) -> None:
        self._study, self._history, self._goals, self._method = study, history, study.goals, study.spec.search.sampler
        self._past = Past(study.goals, self._to_optuna)
        self._encodings: dict[str, Encoding] = {}
        """One for each name and domain that a stored trial has."""
        self._domains: dict[str, Choices | Range] = {}
        self._shared_names: set[str] | None = None
        """The parameters that every complete trial has."""
        self._worst_constraints: dict[str, float] = {}

    def propose(self, agenda: Agenda) -> Proposal:
        """As in Optuna, settings may come up twice: what a trial will ask for is not known yet."""
        origin, listed = next(untried_listed(self._study, agenda), (None, {}))
        sampler, study, current = self._view(agenda.sampler_memo, len(self._history.trials), draw=0)
        with quiet_optuna():
            sampler.before_trial(study, current)
            planned = sampler.sample_relative(study, current, sampler.infer_relative_search_space(study, current))
        planned = {name: value.item() if isinstance(value, np.generic) else value for name, value in planned.items()}
        memo = {PLANNED: planned, GIVEN: listed} if origin == TRY_FIRST else {PLANNED: planned | listed}
        return Proposal(self._study.space.defaults(), current.system_attrs | memo, origin=origin)

    def sample(self, trial: TrialRecord, branch: Branch) -> Any:
        """The value of a parameter that a running trial asks for."""
        if branch.name in (planned := trial.memo.get(PLANNED, {})):
            with suppress(OutOfDomain):
                return coerce_to_domain(planned[branch.name], branch.domain)
        encoding = Encoding(branch)
        if encoding.distribution.single():
            return branch.domain.fallback
        sampler, study, current = self._view({}, trial.number, draw=1 + len(trial.params))
        # TPE would fail on the values of another kind, with an error that names no cause.
        if known := self._domains.get(branch.name):
            require_same_kind(known, branch.domain)
        with quiet_optuna():
            return encoding.from_optuna(sampler.sample_independent(study, current, branch.name, encoding.distribution))

    def has_seen(self, branch: Branch) -> bool:
        """Whether a stored trial is known to have suggested this name from this domain."""
        return canonical_json([branch.name, domain_as_json(branch.domain)]) in self._encodings

    def _view(self, memo: dict[str, Any], number: int, draw: int) -> tuple[BaseSampler, optuna.Study, FrozenTrial]:
        seed = draw_seed(self._study, number, draw)
        self._past.update(list(self._history.trials.values()), self._history)
        past = self._past.for_sampler(self._method, np.random.default_rng(seed))
        current = frozen_trial(len(self._past.trials), TrialState.RUNNING)
        view = StudyView([*map(self._as_shown, past), current], current, memo)
        with quiet_optuna():
            sampler = seeded_sampler(self._study, seed)
            return sampler, view.as_study(self._study.spec.name, self._goals, sampler, NopPruner()), current

    def _as_shown(self, trial: FrozenTrial) -> FrozenTrial:
        """A pruned trial as the sampler should see it. It may have stopped before some suggestions or constraints."""
        if self._past.trials[trial.number].state is not TrialState.PRUNED:
            return trial
        is_tpe = self._method.name == "tpe"
        # The other samplers model only what all trials share, so one such trial would make them random for good.
        if not is_tpe and not trial.params.keys() >= (self._shared_names or set()):
            return frozen_trial(trial.number, TrialState.FAIL)
        if self._worst_constraints and not (is_tpe and trial.values):
            missing = self._worst_constraints.keys() - trial.constraints.keys()
            trial = copy.copy(trial)
            trial.system_attrs = dict(trial.system_attrs)
            for name in missing:
                trial.set_constraint(name, self._worst_constraints[name])
        return trial

    def _to_optuna(self, index: int, trial: TrialRecord, curve: dict[int, float]) -> FrozenTrial:
        encodings = {name: self._encoding(name, domain) for name, domain in trial.memo.get(DOMAINS, {}).items()}
        fields: dict[str, Any] = {
            "params": {name: encoding.to_optuna(trial.params[name]) for name, encoding in encodings.items()},
            "distributions": {name: encoding.distribution for name, encoding in encodings.items()},
            "system_attrs": trial.memo,
        }
        if not trial.finished:
            return frozen_trial(index, TrialState.RUNNING, **fields)
        if trial.value is None:
            # TPE ranks a trial that was pruned before any report below all others, and so learns to avoid it.
            return frozen_trial(index, TrialState.PRUNED if encodings else TrialState.FAIL, **fields)
        fields["values"] = [trial.metrics[metric.name] for metric in self._goals.metrics]
        constraints = self._goals.excesses(trial.metrics) | trial.memo.get(CONSTRAINTS, {})
        if trial.state == State.PRUNED:
            return frozen_trial(index, TrialState.PRUNED, constraints, intermediate_values=curve, **fields)
        self._shared_names = set(encodings) if self._shared_names is None else self._shared_names & encodings.keys()
        for name, excess in constraints.items():
            self._worst_constraints[name] = max(excess, self._worst_constraints.get(name, excess))
        return frozen_trial(index, TrialState.COMPLETE, constraints, **fields)

    def _encoding(self, name: str, domain: dict[str, Any]) -> Encoding:
        if (key := canonical_json([name, domain])) not in self._encodings:
            self._domains[name] = domain_from_json(domain)
            self._encodings[key] = Encoding(Branch(name, self._domains[name], searched=True))
        return self._encodings[key]
