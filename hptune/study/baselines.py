"""The simple models that a study's winner is compared with."""

from typing import NamedTuple

from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.search.records import untuned_subject

MAJORITY, PROBE = "majority", "probe"


class Baseline(NamedTuple):
    name: str
    subject: str
    """What its scores are stored under."""
    settings: Settings

    @property
    def key(self) -> str:
        """Each base model has its own probe, and the verdict shows the winner's."""
        return f"{PROBE}:{self.settings['model']}" if self.name == PROBE else self.name


def baselines(study: Study) -> list[Baseline]:
    space, found = study.space, []
    if not study.task.has_base_model:
        return []
    if study.task.has_majority_baseline(study.data, study.metric):
        found.append(Baseline(MAJORITY, MAJORITY, space.defaults()))
    for model in dict.fromkeys(case["model"] for case in space.cases("model")):
        settings = space.completed({"model": model}, lambda branch: branch.domain.fallback)
        params = space.params(settings)
        if settings["model"] != model:
            # It applies only under a condition that the defaults do not meet.
            continue
        found.append(Baseline(f"untuned:{model}", untuned_subject(params), settings))
        if study.task.takes("head"):
            change = {} if settings.get("head") == PROBE else {"head": PROBE}
            found.append(Baseline(PROBE, untuned_subject(params | change), settings | change))
    return found
