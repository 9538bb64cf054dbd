"""Gives a pretrained model a head for the data's tags."""

from typing import Any

from torch import nn

from hptune.core.errors import BadParameter
from hptune.models.pretrained import init_linear
from hptune.tasks.classification.heads import Head, last_linear
from hptune.tasks.token_classification.tags import TagSet


def attach_head(model: Any, missing: set[str], tags: TagSet, saved_as: str | None) -> Head:
    """A trained head is kept if it has all the data's tags, in any order, and loses its other outputs.

    `missing` names the weights that the model's files lack. `saved_as` is set for weights that are only scored, whose
    head stays as it is.
    """
    config, (name, layer) = model.config, last_linear(model)
    stored = [] if f"{name}.weight" in missing else [config.id2label[index] for index in range(config.num_labels)]
    # Letter case is ignored, unless it tells two of the tags apart.
    positions = {tag.casefold(): index for index, tag in enumerate(stored)}
    positions |= {tag: index for index, tag in enumerate(stored)}
    rows = {tag: positions.get(tag, positions.get(tag.casefold())) for tag in tags.outputs}
    lacking = [tag for tag, row in rows.items() if row is None]
    if saved_as:
        if lacking:
            reason = f"they have no output for {', '.join(lacking[:5])}" if stored else "they have no head"
            raise BadParameter("weights", f"in {saved_as} do not predict this data's tags: {reason}.")
        spellings = {row: tag for tag, row in rows.items()}
        outputs = tuple(spellings.get(row, tag) for row, tag in enumerate(stored))
    else:
        outputs = tags.outputs
        model.set_submodule(name, new := nn.Linear(layer.in_features, len(outputs), layer.bias is not None))
        init_linear(new, config)
        if not lacking:
            new.load_state_dict({key: weights[list(rows.values())] for key, weights in layer.state_dict().items()})
    config.id2label, config.label2id = dict(enumerate(outputs)), {tag: index for index, tag in enumerate(outputs)}
    model.num_labels = len(outputs)
    is_unmatched = not (lacking or saved_as) and all(map(str.isdecimal, outputs))
    return Head(outputs, is_pretrained=not lacking, reads_mean=False, unmatched=outputs if is_unmatched else ())
