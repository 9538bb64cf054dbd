"""Saves a stored classifier again, in the form that is exported."""

from contextlib import nullcontext
from pathlib import Path

from transformers import AutoModelForSequenceClassification

from hptune.models import mean_pooling, pretrained, score_scale
from hptune.models.model_files import RAW_OUTPUTS


def save_again(stored: Path, to: Path, has_pooling_layer: bool, trust_remote_code: bool) -> None:
    """Replaces the weights and the config in `to`, for a stored model with scaled scores or a fragile pooling layer."""
    with pretrained.loading(str(stored)):
        model = AutoModelForSequenceClassification.from_pretrained(stored, trust_remote_code=trust_remote_code)
    if scores := score_scale.scores_of_head(model.config):
        model.config.update({"target_range": scores[1], "sentence_transformers": RAW_OUTPUTS})
    # These are links to the stored files. A model's own code is saved again too.
    for file in [*to.glob("*.py"), to / "config.json", *to.glob("*.safetensors*")]:
        file.unlink()
    reads_mean = has_pooling_layer and mean_pooling.unfold(model)
    with score_scale.on_data_scale(model), mean_pooling.folded(model) if reads_mean else nullcontext():
        model.save_pretrained(to)
