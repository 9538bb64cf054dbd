"""What an objective sees as `trial.study`."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from hptune.runners.objective.channel import Channel
from hptune.runners.objective.plain_values import plain

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial, TrialState

_PROPERTIES = ("best_params", "best_value", "best_trial", "best_trials", "trials", "user_attrs")


class ObjectiveStudy:
    """Stands in for `optuna.Study`: it can be read, given user attributes and stopped, but it starts no trials."""

    _study_id = 0
    _storage: Any

    def __init__(self, channel: Channel, name: str, metric_names: list[str]) -> None:
        self._channel, self.study_name, self.metric_names = channel, name, metric_names

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return self._channel.call("read_study", name)
        raise AttributeError(f"trial.study has no {name} under hptune. Set up the search in the study file.")

    @property
    def directions(self) -> list[Any]:
        return self._channel.call("directions")

    @property
    def direction(self) -> Any:
        if self._is_multi_objective():
            raise RuntimeError("A study with several objectives has no single direction. Use study.directions.")
        return self.directions[0]

    def get_trials(self, deepcopy: bool = True, states: "Container[TrialState] | None" = None) -> "list[FrozenTrial]":
        return [trial for trial in self.trials if states is None or trial.state in states]

    def set_user_attr(self, key: str, value: Any) -> None:
        self._channel.call("set_study_attr", str(key), plain(value))

    def stop(self) -> None:
        """Pauses the study once this trial has ended, as `hptune stop` does."""
        self._channel.call("stop_study")

    def _is_multi_objective(self) -> bool:
        """The Hugging Face Trainer asks this before it reports."""
        return len(self.metric_names) > 1
