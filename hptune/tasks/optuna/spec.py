"""The optuna task, which calls an `objective(trial)` that was written for `study.optimize`."""

from collections.abc import Iterator

from hptune.config.study import Study
from hptune.core.errors import BadParameter, Problem
from hptune.tasks.base import TaskSpec
from hptune.tasks.command.spec import COMMAND


class Optuna(TaskSpec):
    def study_problems(self, study: Study) -> Iterator[Problem]:
        search, place = study.spec.search, study.document.place
        for name in dict.fromkeys(branch.name for branch in study.space.searched):
            cause = "is searched, but the objective's `suggest` calls are this task's search space."
            yield study.locate(BadParameter(name, cause, "Change the range there. Here, one value fixes it."))
        for name in study.space.defaults():
            if any(name in given for given in search.try_first):
                cause = f"search.try_first has {name}, which `params` fixes."
                yield Problem(place("search", "try_first"), cause, "Remove one of the two.")
        if search.sampler.name == "grid":
            cause = "search.sampler cannot be grid, because an objective's space is not known before it runs."
            yield Problem(place("search", "sampler"), cause, "Use tpe or random, or list the grid in search.try_first.")
        for name in ("prior", "spacing"):
            if search.sampler.arguments.get(name):
                cause = f"search.sampler.{name} has no effect on the {self.name} task."
                yield Problem(place("search", "sampler"), cause, "Remove it.")
        if search.total_epochs:
            cause = "search.total_epochs cannot limit an objective, whose steps need not be epochs."
            yield Problem(place("search", "total_epochs"), cause, "Use search.trials or search.timeout.")
        returned = [metric.name for metric in study.goals.metrics]
        for name in study.goals.bounds:
            if name not in returned:
                cause = f"search.constraints has {name}, but the objective returns only {', '.join(returned)}."
                fix = f"Call trial.set_constraint({name!r}, value) in the objective instead."
                yield Problem(place("search", "constraints", name), cause, fix)


OPTUNA = Optuna(
    name="optuna",
    implementation="hptune.tasks.optuna.runner:OptunaTask",
    input="objective",
    parameters=COMMAND.parameters,
    has_init=True,
    suggests_params=True,
)
