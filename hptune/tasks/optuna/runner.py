"""The optuna task: a user's `objective(trial)`, called in the training child."""

import inspect
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from hptune.config.study import Study
from hptune.core.errors import BadParameter, InputError, TrialFailed
from hptune.core.events import Answer, Call, Finished, Pruned
from hptune.core.files import copy_files
from hptune.core.protocols import Artifacts, RunConfig
from hptune.runners.hf_trainer.objective import ObjectiveTrainer, TrainerPruned
from hptune.runners.objective.channel import Channel
from hptune.runners.objective.study import ObjectiveStudy
from hptune.runners.objective.trial import ObjectiveTrial
from hptune.runners.user_calls import as_metrics, takes_arguments, work_in
from hptune.tasks.optuna.importing import once_imported
from hptune.tasks.optuna.own_search import own_search, refuse_storage_calls


class OptunaTask:
    def __init__(self, study: Study, data: None) -> None:
        assert study.spec.objective
        self._study, self._source = study, study.spec.objective
        work_in(study.folder)
        # Integrations check `isinstance(trial, optuna.Trial)`.
        once_imported(lambda optuna: optuna.Trial.register(ObjectiveTrial))
        self._objective, self._constraints_func = own_search(self._source, study.folder)
        self._check_objective()

    def _check_objective(self) -> None:
        place, objective = self._study.document.place("objective"), self._objective
        if inspect.isclass(objective):
            fix = f"Add `objective = {objective.__name__}(...)` to its file, and name that."
            raise InputError(f"{self._source} is a class, and an objective is one of its instances.", fix, place=place)
        if inspect.isgeneratorfunction(objective):
            fix = "Call trial.report and return the score, or use `task: function`."
            raise InputError(f"{self._source} yields, which an Optuna objective cannot.", fix, place=place)
        if not takes_arguments(objective, 1):
            fix = "Name a function of the trial alone that calls it, or for (params, trial) use `task: function`."
            raise InputError(f"{self._source} cannot be called with a trial alone.", fix, place=place)

    def problems(self) -> Iterator[BadParameter]:
        refuse_storage_calls(self._source, self._study.folder)
        return iter(())

    def run(self, config: RunConfig, artifacts: Artifacts | None, ask: Callable[[Call], Answer]) -> Finished | Pruned:
        names = [metric.name for metric in self._study.goals.metrics]
        with closing(Channel(ask)) as channel, tempfile.TemporaryDirectory(prefix="trial-") as folder:
            directory = Path(folder)
            trial = ObjectiveTrial(channel, ObjectiveStudy(channel, self._study.spec.name, names), config, directory)
            trainer = ObjectiveTrainer(self._study, trial)
            try:
                with trainer.listening():
                    metrics = self._metrics(self._objective(trial), names)
                    trainer.keep_model(metrics[names[0]])
            except TrainerPruned:
                return Pruned(None)
            except Exception as error:
                if "optuna" in sys.modules and isinstance(error, sys.modules["optuna"].TrialPruned):
                    return Pruned(str(error) or None)
                raise
            for metric in self._study.goals.metrics:
                # Objectives return the worst possible value to reject their settings.
                if metric.rank(metrics[metric.name]) == math.inf:
                    channel.call("reject")
                    return Pruned(f"it returned {metrics[metric.name]}")
            if self._constraints_func:
                frozen = trial._frozen([metrics[name] for name in names])
                trial._set_constraints("constraints_func", self._constraints_func(frozen))
            channel.call("set_result", metrics)
            if artifacts and directory.is_dir() and any(directory.iterdir()):
                return Finished(artifacts.put("final", lambda to: copy_files(directory, to)))
            return Finished()

    def _metrics(self, result: Any, names: list[str]) -> dict[str, float]:
        if result is None:
            raise TrialFailed(f"{self._source} returned None, not a score")
        if hasattr(result, "tolist"):
            result = result.tolist()
        values = result if isinstance(result, Sequence) and not isinstance(result, str | bytes) else [result]
        if len(values) != len(names):
            count = f"{len(values)} value{'' if len(values) == 1 else 's'}"
            raise TrialFailed(f"{self._source} returned {count}, but `direction` lists {len(names)}")
        metrics = as_metrics(dict(zip(names, values, strict=True)), names[0], self._source)
        for metric in self._study.goals.metrics:
            if math.isnan(value := metrics[metric.name]) or metric.rank(value) == -math.inf:
                raise TrialFailed(f"{metric.name} came out as {'NaN' if math.isnan(value) else 'infinite'}")
        return metrics
