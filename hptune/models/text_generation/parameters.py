"""The parameters and the names of the metrics for generated text. This module imports no torch."""

from hptune.config.parameters import Parameter, code
from hptune.config.space import Space
from hptune.core.metrics import Metric
from hptune.training.parameters import Problems, scale_problems

TEXT_METRICS = ("chrf", "exact_match", "bleu", "rouge1", "rouge2", "rougeL")
GENERATION_BATCH_SIZE = 64
GENERATION_PARAMETERS = {
    "generation.batch_size": Parameter(
        int, implied=GENERATION_BATCH_SIZE, low=1, searchable=False, help="Texts generated at once."
    ),
    "generation.num_beams": Parameter(
        int, low=1, aliases=("generation_num_beams",), help="The beam width. By default the model's."
    ),
    "generation.max_new_tokens": Parameter(
        int, low=1, help="Limits a generated text. By default the longest training target plus 8."
    ),
    "postprocess": Parameter(
        str, optional=True, read=code, help="A function from text to text, applied to predictions and targets."
    ),
}


def postprocess_problems(space: Space, metric: Metric) -> Problems:
    if not metric.function and metric.name in TEXT_METRICS:
        yield from scale_problems(space, ["postprocess"], metric.name, None)
