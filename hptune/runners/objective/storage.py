"""What an objective sees as `trial.storage`."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from hptune.runners.objective.plain_values import plain

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial, TrialState

    from hptune.runners.objective.trial import ObjectiveTrial


def unsupported(name: str) -> tuple[str, str]:
    cause = f"trial.storage has no {name} under hptune, which stores the study itself."
    return cause, "Use trial.set_user_attr for values, trial.directory for files, and trial.study to read the study."


class Storage:
    """Stands in for Optuna's storage: it reads any trial, and sets attributes of the running one. Ids are numbers."""

    def __init__(self, trial: "ObjectiveTrial") -> None:
        self._trial = trial

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(" ".join(unsupported(name)))

    def get_trial(self, trial_id: int) -> "FrozenTrial":
        return self._trial._frozen() if trial_id == self._trial.number else self._trial.study.trials[trial_id]

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: "Container[TrialState] | None" = None
    ) -> "list[FrozenTrial]":
        return self._trial.study.get_trials(deepcopy, states)

    def get_trial_params(self, trial_id: int) -> dict[str, Any]:
        return self.get_trial(trial_id).params

    def get_trial_user_attrs(self, trial_id: int) -> dict[str, Any]:
        return self.get_trial(trial_id).user_attrs

    def get_trial_system_attrs(self, trial_id: int) -> dict[str, Any]:
        return self.get_trial(trial_id).system_attrs

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._running(trial_id).set_user_attr(key, value)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        trial = self._running(trial_id)
        # This is where Optuna keeps constraints, and a trial that breaks one must not win.
        if key == "constraints":
            trial._set_constraints(key, value)
        elif key.startswith("constraints:"):
            trial.set_constraint(key.removeprefix("constraints:"), value)
        else:
            trial._channel.call("set_system_attr", key, plain(value))

    def _running(self, trial_id: int) -> "ObjectiveTrial":
        if trial_id != self._trial.number:
            cause = f"Trial {self._trial.number} cannot change trial {trial_id}."
            raise ValueError(f"{cause} Use study.set_user_attr for what trials share.")
        return self._trial
