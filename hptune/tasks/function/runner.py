"""The function task: a user's objective, called in the training child."""

import copy
from collections.abc import Generator, Iterator

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.errors import InputError, TrialFailed
from hptune.core.user_code import load_object
from hptune.runners.own_code.run import OwnCodeTask, OwnCodeTrial, Report
from hptune.runners.user_calls import takes_arguments
from hptune.tasks.function.optuna_style import always_suggests, is_optuna_call


class FunctionTask(OwnCodeTask):
    epoch_name = "trial.epoch"

    def __init__(self, study: Study, data: None) -> None:
        super().__init__(study, data)
        assert study.spec.objective
        self.source = study.spec.objective
        self._objective = load_object(self.source, study.folder)
        self._arguments = next((count for count in (2, 1) if takes_arguments(self._objective, count)), 0)
        if not self._arguments:
            cause = f"{self.source} cannot be called with (params, trial)."
            raise InputError(cause, "Give it those arguments.", place=study.document.place("objective"))
        if always_suggests(self._objective):
            cause = f"{self.source} is written for Optuna, but the function task gives it a dict of parameters."
            raise InputError(cause, "Use `task: optuna`, which runs it unchanged.", place=study.document.place("task"))

    def reports(self, settings: Settings, trial: OwnCodeTrial) -> Generator[Report, None, None]:
        params = copy.deepcopy(settings)
        try:
            result = self._objective(*(params, trial)[: self._arguments])
            if isinstance(result, Iterator):
                yield from _with_return_value(result, trial)
            elif result is not None:
                yield Report(result, final=True)
        except AttributeError as error:
            if not (is_optuna_call(error.name) and (error.obj is params or error.obj is trial)):
                raise
            fix = "for an objective(trial) that is written for Optuna, use `task: optuna` and start the study afresh"
            raise TrialFailed(f"{self.source} calls {error.name}, which the function task lacks; {fix}") from error


def _with_return_value(scores: Iterator[object], trial: OwnCodeTrial) -> Generator[Report, None, None]:
    """A generator's return value counts only if it never yielded, in this run or an earlier one."""
    reported = trial._epoch > 0
    try:
        while True:
            score = next(scores)
            reported = True
            yield Report(score)
    except StopIteration as end:
        if not reported and end.value is not None:
            yield Report(end.value, final=True)
    finally:
        if isinstance(scores, Generator):
            scores.close()
