"""What the learners share whose models write text."""

from typing import Any, TypeVar

from hptune.config.space import Settings
from hptune.core.predictions import Generated
from hptune.models.text_generation.generator import TextGenerator
from hptune.models.text_generation.metrics import Postprocess, text_metrics
from hptune.models.text_generation.parameters import GENERATION_BATCH_SIZE
from hptune.runners.loop.transformer_task import TransformerLearner, TransformerTask
from hptune.training.sequences import Sequences

Generator = TypeVar("Generator", bound=TextGenerator)


class GeneratingLearner(TransformerLearner[Generator]):
    def __init__(self, task: TransformerTask, settings: Settings, generator: Generator) -> None:
        super().__init__(task, settings, generator)
        self._postprocess = Postprocess(settings, task.study.folder)
        self._generated: Generated | None = None

    def generate(self, prompts: Sequences, targets: list[str]) -> Generated:
        batch_size = self.settings.get("generation.batch_size") or GENERATION_BATCH_SIZE
        texts = self.task_model.generate(prompts, batch_size)
        return Generated(self._postprocess(texts), self._postprocess(targets))

    def score_texts(self, generated: Generated) -> dict[str, Any]:
        """Adds the metrics of text to `outcomes`, and returns the texts under the names that a user's metric takes."""
        self._generated = generated
        self.outcomes |= text_metrics(generated.texts, generated.targets)
        return {"predictions": generated.texts, "targets": generated.targets}

    def predictions(self, split: str) -> Generated | None:
        return self._generated
