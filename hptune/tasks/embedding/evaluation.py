"""Scores a model on a split, with the metrics that the split's shape gives."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import dot_score, normalize_embeddings
from torch import Tensor

from hptune.core.errors import TrialFailed
from hptune.core.outcomes import Outcomes
from hptune.data.dataset import Dataset
from hptune.tasks.classification.metrics import correlations, ranking_metrics
from hptune.tasks.embedding import metrics
from hptune.tasks.embedding.forward import FastForward
from hptune.tasks.embedding.loss_table import CLASSES, SCORED
from hptune.tasks.embedding.spec import METRICS
from hptune.tasks.embedding.tokens import TokenizedData, Tokens, number_texts
from hptune.training.sequences import by_length, in_row_order


class EmbeddingCache:
    """Embeds each distinct text once, for one evaluation."""

    def __init__(self, model: SentenceTransformer, tokenized: TokenizedData, forward: FastForward) -> None:
        self.model, self._tokenized, self._forward = model, tokenized, forward
        self._embeddings: dict[Tokens, Tensor] = {}

    def distinct(self, split: str, role: str) -> tuple[Tensor, np.ndarray]:
        column = self._tokenized.column(self.model, split, role)
        if column.tokens not in self._embeddings:
            self._embeddings[column.tokens] = self._embed(column.tokens)
        return self._embeddings[column.tokens], column.ids

    def rows(self, split: str, role: str, indices: np.ndarray | slice = slice(None)) -> Tensor:
        vectors, ids = self.distinct(split, role)
        return vectors[torch.tensor(ids[indices])]

    def _embed(self, tokens: Tokens) -> Tensor:
        model = self.model
        batches, parts = list(by_length(tokens.lengths, model.device)), []
        for ids in batches:
            self._forward.prefetch([features := tokens.features(model, ids, model.device)], [(tokens, ids)])
            parts.append(model(features)["sentence_embedding"][:, : model.truncate_dim])
        embeddings = in_row_order(parts, batches)
        # No score is greater than NaN, so a ranking would put it in first place.
        if not embeddings.isfinite().all():
            raise TrialFailed("the embeddings became NaN or infinite")
        return embeddings


def targets(data: Dataset, split: str) -> np.ndarray | None:
    """Each row's score, 0/1 label or class number."""
    shape, rows = data.shapes[split], data.splits[split]
    if shape.target == "score":
        return data.scores(split)
    if shape.target is None:
        return None
    if shape.labels == "binary":
        return rows["label"].to_numpy()
    # Classes are numbered as in the training split, on which a loss's classifier is trained.
    train_labels = data.splits["train"]["label"].chunks if data.shapes["train"] == shape else []
    numbers = pa.concat_arrays([*train_labels, *rows["label"].chunks]).dictionary_encode().indices
    return numbers.to_numpy()[-len(rows) :].astype(np.int64)


def split_metrics(cache: EmbeddingCache, data: Dataset, split: str, goals: list[str]) -> dict[str, Outcomes]:
    """`goals` names the study's metrics, which may be retrieval metrics at depths of their own."""
    model, embeddings, distinct = cache.model, partial(cache.rows, split), partial(cache.distinct, split)

    def pairwise(first: str, second: str) -> np.ndarray:
        return model.similarity_pairwise(embeddings(first), embeddings(second)).cpu().numpy()

    shape, rows, labels = data.shapes[split], data.splits[split], targets(data, split)
    if labels is not None:
        if shape.name == CLASSES:
            return {"triplet_accuracy": metrics.class_triplet_accuracy(embeddings("text"), labels, model.similarity)}
        similarities = pairwise(*shape.texts)
        return correlations(similarities, labels) if shape.name == SCORED else ranking_metrics(similarities, labels)

    result = {}
    if "negative" in shape.texts:
        result["triplet_accuracy"] = Outcomes.mean(pairwise("anchor", "positive") > pairwise("anchor", "negative"))
    if data.corpus is None or not data.searches_corpus(split):
        (queries, query), (documents, document) = distinct("anchor"), distinct("positive")
    else:
        _, (query,) = number_texts([rows["query_id"]])
        queries = embeddings("anchor")[torch.tensor(np.unique(query, return_index=True)[1])]
        documents = cache.rows("corpus", "positive")
        document = pc.index_in(rows["document_id"], data.corpus["id"]).to_numpy()
    relevant = np.stack([query, document], axis=1)
    similarity = model.similarity
    if model.similarity_fn_name == "cosine":
        # The library would copy the whole corpus to normalize it for every block of queries.
        queries, documents, similarity = normalize_embeddings(queries), normalize_embeddings(documents), dot_score
    return result | metrics.retrieval(queries, documents, relevant, similarity, (*METRICS[shape.name], *goals))
