"""The base models that `model: auto` screens for a study."""

from hptune.auto import base_models
from hptune.auto.base_models import BaseModel
from hptune.config.study import Study, StudyData
from hptune.data.language import guess_language
from hptune.study.defaults import written_params
from hptune.tasks.base import Recipe

_LANGUAGE_SAMPLE = 500


def recipe_of(study: Study) -> Recipe:
    assert study.task.recipe and study.data
    return study.task.recipe(study.data, study.goals, written_params(study.spec, study.task))


def candidates(study: Study, data: StudyData) -> list[BaseModel]:
    assert data
    if study.spec.search.models:
        return list(map(BaseModel, dict.fromkeys(study.spec.search.models)))
    columns = data.sample_texts(_LANGUAGE_SAMPLE)
    texts = [" ".join(text[:150] for text in row) for row in zip(*columns, strict=True)]
    return base_models.candidates(recipe_of(study).use, guess_language(texts))
