"""Scores a model on a split, with the metrics that the split's shape gives."""

import numpy as np
import pyarrow.compute as pc
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from hptune.config.embedding import METRICS
from hptune.config.embedding_losses import CLASSES, LABELLED, SCORED
from hptune.data.dataset import Dataset
from hptune.tasks.embedding import metrics
from hptune.tasks.embedding.texts import Texts, targets
from hptune.tasks.embedding.tokens import Tokens, numbered
from hptune.training.events import TrialFailed

_TOKENS_AT_ONCE = {"cpu": 2048}
_TOKENS_ON_A_GPU = 32_768


def split_metrics(model: SentenceTransformer, data: Dataset, texts: Texts, split: str, also: str) -> dict[str, float]:
    """`also` names the study's metric, which may be a retrieval metric at a depth of its own."""
    embedded: dict[Tokens, Tensor] = {}

    def distinct(role: str, where: str = split) -> tuple[Tensor, np.ndarray]:
        column = texts.column(model, where, role)
        if column.tokens not in embedded:
            embedded[column.tokens] = _embed(model, column.tokens)
        return embedded[column.tokens], column.ids

    def each_row(role: str, where: str = split) -> Tensor:
        vectors, ids = distinct(role, where)
        return vectors[torch.tensor(ids)]

    def pairwise(first: str, second: str) -> np.ndarray:
        return model.similarity_pairwise(each_row(first), each_row(second)).cpu().numpy()

    shape, rows, target = data.shapes[split], data.splits[split], targets(data, split)
    if target is not None:
        if shape.name == CLASSES:
            return {"triplet_accuracy": metrics.class_triplet_accuracy(each_row("text"), target, model.similarity)}
        judge = {SCORED: metrics.correlations, LABELLED: metrics.average_precision}[shape.name]
        return judge(pairwise(*shape.texts), target)

    result = {}
    if "negative" in shape.texts:
        result["triplet_accuracy"] = float(np.mean(pairwise("anchor", "positive") > pairwise("anchor", "negative")))
    if data.corpus is None:
        (queries, query), (documents, document) = distinct("anchor"), distinct("positive")
    else:
        _, (query,) = numbered([rows["query_id"]])
        queries = each_row("anchor")[torch.tensor(np.unique(query, return_index=True)[1])]
        documents = each_row("positive", "corpus")
        document = pc.index_in(rows["document_id"], data.corpus["id"]).to_numpy()
    relevant = np.stack([query, document], axis=1)
    return result | metrics.retrieval(queries, documents, relevant, model.similarity, (*METRICS[shape.name], also))


def _embed(model: SentenceTransformer, tokens: Tokens) -> Tensor:
    order = np.argsort(-tokens.lengths, kind="stable")
    budget = _TOKENS_AT_ONCE.get(model.device.type, _TOKENS_ON_A_GPU)
    parts, start = [], 0
    while start < len(order):
        ids = order[start : start + max(1, budget // max(1, tokens.lengths[order[start]]))]
        parts.append(model(tokens.features(model, ids, model.device))["sentence_embedding"][:, : model.truncate_dim])
        start += len(ids)
    embeddings = torch.cat(parts)[torch.from_numpy(np.argsort(order))]
    # NaN compares as less than nothing, which a ranking would count as first place.
    if not embeddings.isfinite().all():
        raise TrialFailed("the embeddings became NaN or infinite")
    return embeddings
