"""Resolves `model: auto`: scores the candidates on a sample of the training rows, and shortlists a few."""

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from hptune.auto.base_models import BaseModel
from hptune.auto.candidates import candidates, recipe_of
from hptune.auto.planning import NOMINAL_SECONDS, Planner, Workload
from hptune.config.study import Study, StudyData
from hptune.core.errors import HptuneError, InputError, NotDownloaded, Problem, UnusableModel
from hptune.core.events import Measurement
from hptune.core.protocols import RunConfig
from hptune.models.hub_access import REACH_THE_HUB
from hptune.study.build import with_defaults
from hptune.study.learning_rates import uses_default_rate
from hptune.tracking import formatting
from hptune.tracking.observer import Tracker

_SHARE_OF_BUDGET, _MAX_SECONDS, _SECONDS_WITHOUT_TIMEOUT = 0.06, 120.0, 20.0
_MAX_LOADING_SECONDS = 4.0
"""A model that takes longer to load is being downloaded, which the study's time limit does not pay for."""
_PILOT_ROWS, _MIN_ROWS, _MAX_ROWS = 32, 192, 1024

Measure = Callable[[RunConfig, int], Measurement]
"""Scores and times a model on this many training rows, in the training child."""


def screened(study: Study, data: StudyData, measure: Measure, tracker: Tracker, workers: int = 1) -> Study:
    """The study with its shortlist of base models, and a search space that is sized to them."""
    assert data
    search, defaults = study.spec.search, study.space.defaults()
    runs, trained, scored = search.folds or 1, len(data.splits["train"]), len(data.splits["validation"])
    if search.folds:
        trained, scored = (trained + scored) * (runs - 1) // runs, (trained + scored) // runs
    workload = Workload(
        train_rows=trained,
        evaluation_rows=scored if data.corpus is None else len(data.corpus),
        # Workers share this machine, so each is slower than screening measures.
        seconds=(search.timeout or NOMINAL_SECONDS) / workers,
        has_timeout=bool(search.timeout),
        max_epochs=max(1, search.total_epochs // runs) if search.total_epochs else math.inf,
        given={name: defaults[name] for name in study.spec.params or {} if name in defaults},
        runs_per_trial=runs,
    )
    planner = Planner(recipe_of(study), workload)
    allowance = min(_SHARE_OF_BUDGET * workload.seconds, _MAX_SECONDS) if search.timeout else _SECONDS_WITHOUT_TIMEOUT
    screening = _Screening(study, measure, tracker, allowance)
    measured = list(screening.measure(candidates(study, data), len(data.splits["train"]), planner))
    if not measured:
        raise screening.nothing_usable()
    seconds = screening.seconds + screening.loading_seconds
    shortlist = planner.shortlist(measured, screening.rows, seconds, uses_default_rate(study))
    skipped = {name: error.cause.partition("\n")[0] for name, error in screening.skipped.items()}
    shortlist = replace(shortlist, skipped=skipped)
    for line in formatting.ranking(shortlist.summary()):
        tracker.report(line)
    return with_defaults(study, shortlist.recommendation, json.loads(json.dumps(asdict(shortlist))))


class _Screening:
    def __init__(self, study: Study, measure: Measure, tracker: Tracker, allowance: float) -> None:
        self._study, self._measure, self._tracker, self._allowance = study, measure, tracker, allowance
        self.rows, self.seconds, self.loading_seconds = 0, 0.0, 0.0
        self.skipped: dict[str, HptuneError] = {}

    def nothing_usable(self) -> InputError:
        fix = "Name a model or a folder in params.model, or list others in search.models."
        if any(isinstance(error, NotDownloaded) for error in self.skipped.values()):
            fix = f"{REACH_THE_HUB} To work without the Hub, list model folders in search.models."
        place = self._study.document.place("params", "model")
        reasons = [Problem(name, error.cause, error.fix) for name, error in self.skipped.items()]
        return InputError.of([Problem(place, "no candidate of `model: auto` can be used.", fix), *reasons])

    def measure(self, models: list[BaseModel], train_rows: int, planner: Planner) -> Iterator[Measurement]:
        """The first usable model sets the pace, from which the cost of the others is predicted before a download."""
        pace, pilot = 0.0, None
        for index, candidate in enumerate(models):
            if not pilot:
                if not (pilot := self._screen(candidate, _PILOT_ROWS)):
                    continue
                pace = pilot.row_seconds / (candidate.weights or 1)
                row_seconds = pace * sum(model.weights or 1 for model in models[index:])
                self.rows = min(max(int(self._allowance / row_seconds), _MIN_ROWS), _MAX_ROWS, train_rows)
            elif not self._has_time_for(replace(pilot, row_seconds=pace * candidate.weights), planner):
                self.skipped[candidate.name] = HptuneError("there was no time for it.")
                self._tracker.report(f"There is no time to screen {candidate.name}.")
                continue
            if measurement := self._screen(candidate, self.rows):
                self.seconds += self.rows * measurement.row_seconds
                yield measurement

    def _has_time_for(self, predicted: Measurement, planner: Planner) -> bool:
        """A model that the user has listed has no predicted cost, and is always screened."""
        fits = self.seconds + self.rows * predicted.row_seconds <= self._allowance
        return not predicted.row_seconds or (fits and planner.can_start(predicted))

    def _screen(self, candidate: BaseModel, rows: int) -> Measurement | None:
        study, name = self._study, candidate.name
        assert study.data
        self._tracker.activity(f"Screening {name}")
        settings = {**study.space.defaults(), "model": name}
        settings = study.task.model_defaults(settings, study.data, study.folder) | settings
        start = time.monotonic()
        try:
            measurement = self._measure(RunConfig(settings, study.spec.search.seed), rows)
        except InputError:
            raise
        except HptuneError as error:
            # The fix for a model that does not load is to check its name, and only a listed one is the user's.
            is_built_in = isinstance(error, UnusableModel) and not study.spec.search.models
            self.skipped[name] = type(error)(error.cause) if is_built_in else error
            self._tracker.notice(f"Skipping {name}: {self.skipped[name]}")
            return None
        self.loading_seconds += min(time.monotonic() - start - rows * measurement.row_seconds, _MAX_LOADING_SECONDS)
        return measurement
