"""Metrics of predicted tags. Their outcomes have one row for each sentence, since its words are not independent."""

import operator
from collections.abc import Sequence

import numpy as np

from hptune.core.outcomes import Outcomes
from hptune.tasks.token_classification.tags import Entity

Tagged = Sequence[Sequence[str]]
Entities = Sequence[Sequence[Entity]]


def entity_metrics(predictions: Entities, targets: Entities) -> dict[str, Outcomes]:
    """An entity is correct if its type and both its ends are. All types are counted together."""
    counts = []
    for found, wanted in zip(map(set, predictions), map(set, targets), strict=True):
        counts.append((len(found & wanted), len(found), len(wanted)))
    correct, predicted, true = np.array(counts).T
    return {
        "entity_f1": Outcomes.of("ratio", 2 * correct, predicted + true),
        "entity_precision": Outcomes.of("ratio", correct, predicted),
        "entity_recall": Outcomes.of("ratio", correct, true),
    }


def token_accuracy(predictions: Tagged, targets: Tagged) -> Outcomes:
    correct = [sum(map(operator.eq, *sentence)) for sentence in zip(predictions, targets, strict=True)]
    return Outcomes.of("ratio", correct, [len(tags) for tags in targets])
