"""Chooses a study's search policy. Nothing else that runs trials asks what kind of study it is."""

from hptune.auto.policy import AutoPolicy
from hptune.config.study import Study
from hptune.search.objective_policy import ObjectivePolicy
from hptune.search.policy import SearchPolicy


def policy_for(study: Study) -> type[SearchPolicy]:
    if study.task.suggests_params:
        return ObjectivePolicy
    return AutoPolicy if study.screening else SearchPolicy
