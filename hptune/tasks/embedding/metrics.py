"""Metrics from embeddings, defined as sentence-transformers' evaluators define them."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from hptune.core.outcomes import Outcomes
from hptune.tasks.embedding.spec import RETRIEVAL_METRIC

Similarity = Callable[[Tensor, Tensor], Tensor]

_BLOCK = 1 << 24
"""The maximum number of similarities in memory at once."""


def class_triplet_accuracy(embeddings: Tensor, labels: np.ndarray, similarity: Similarity) -> Outcomes:
    """Over every triplet of a text, another of its class and one of another class."""
    correct, total = [], []
    rows = max(1, _BLOCK // len(labels))
    for start in range(0, len(labels), rows):
        for anchor, scores in enumerate(similarity(embeddings[start : start + rows], embeddings).cpu().numpy(), start):
            same = labels == labels[anchor]
            negatives = np.sort(scores[~same])
            same[anchor] = False
            correct.append(np.searchsorted(negatives, scores[same]).sum())
            total.append(len(negatives) * same.sum())
    return Outcomes.of("ratio", correct, total)


def retrieval(
    queries: Tensor, documents: Tensor, relevant: np.ndarray, similarity: Similarity, names: Iterable[str]
) -> dict[str, Outcomes]:
    """`relevant` holds a (query, document) row for each relevant pair. Ties go to the earlier document."""
    first_rows = np.unique(relevant[:, 0], return_index=True)[1]
    relevant = np.unique(relevant, axis=0)
    query = relevant[:, 0]
    ranks = _ranks(queries, documents, relevant, similarity)
    counts = np.bincount(query)
    result = {}
    for name in names:
        if match := RETRIEVAL_METRIC.fullmatch(name):
            k = int(match[2])
            found = ranks < k
            if match[1] == "recall":
                per_query = np.bincount(query, found) / counts
            elif match[1] == "mrr":
                per_query = np.zeros(len(counts))
                np.maximum.at(per_query, query, found / (ranks + 1))
            else:
                ideal = np.cumsum(1 / np.log2(np.arange(counts.max()) + 2))
                per_query = np.bincount(query, found / np.log2(ranks + 2)) / ideal[np.minimum(counts, k) - 1]
            result[name] = Outcomes.mean(per_query, first_rows)
    return result


def top_documents(queries: Tensor, documents: Tensor, similarity: Similarity, count: int) -> Tensor:
    """For each query, the numbers of the documents that rank first."""
    blocks = queries.split(max(1, _BLOCK // len(documents)))
    return torch.cat([similarity(block, documents).topk(min(count, len(documents))).indices for block in blocks])


def _ranks(queries: Tensor, documents: Tensor, relevant: np.ndarray, similarity: Similarity) -> np.ndarray:
    """How many documents come before each relevant one."""
    positions = torch.arange(len(documents), device=documents.device)
    ranks = []
    for pairs in torch.from_numpy(relevant).to(documents.device).long().split(max(1, _BLOCK // len(documents))):
        block_queries, rows = pairs[:, 0].unique(return_inverse=True)
        scores, document = similarity(queries[block_queries], documents)[rows], pairs[:, 1:]
        document_score = scores.gather(1, document)
        ranks.append(((scores > document_score) | ((scores == document_score) & (positions < document))).sum(1))
    return torch.cat(ranks).cpu().numpy()
