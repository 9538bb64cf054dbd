"""Metrics of predicted classes, labels and numbers."""

import numpy as np
import pyarrow as pa

from hptune.core.outcomes import Outcomes

_DEPTH = 10


def class_metrics(predicted: np.ndarray, targets: np.ndarray) -> dict[str, Outcomes]:
    by_class = {name: Outcomes.of(name, predicted, targets) for name in ("macro_f1", "matthews")}
    return {"accuracy": Outcomes.mean(predicted == targets), **by_class}


def multilabel_metrics(predicted: np.ndarray, targets: np.ndarray) -> dict[str, Outcomes]:
    """`targets` may have more columns: labels that the model has no output for."""
    predicted = np.pad(predicted, ((0, 0), (0, targets.shape[1] - predicted.shape[1]))).astype(np.int8)
    overlap, total = 2 * predicted * targets, predicted + targets
    return {
        "macro_f1": Outcomes("mean_of_ratios", np.hstack([overlap, total])),
        "micro_f1": Outcomes.of("ratio", overlap.sum(1), total.sum(1)),
        "accuracy": Outcomes.mean((predicted == targets).all(1)),
    }


def correlations(predicted: np.ndarray, targets: np.ndarray) -> dict[str, Outcomes]:
    return {name: Outcomes.of(name, predicted, targets) for name in ("spearman", "pearson")}


def regression_metrics(predicted: np.ndarray, targets: np.ndarray) -> dict[str, Outcomes]:
    errors = predicted - targets
    return {**correlations(predicted, targets), "mse": Outcomes.mean(errors**2), "mae": Outcomes.mean(abs(errors))}


def ranking_metrics(
    scores: np.ndarray, relevant: np.ndarray, queries: pa.ChunkedArray | None = None
) -> dict[str, Outcomes]:
    """With `queries`, each query's rows are also ranked among themselves, if some are relevant and some are not."""
    result = {"average_precision": Outcomes.of("average_precision", scores, relevant)}
    if queries is None:
        return result
    query = queries.combine_chunks().dictionary_encode().indices.to_numpy()
    # Among equal scores the relevant row comes last, so that a constant model gains nothing from the file's order.
    order = np.lexsort((relevant, -scores, query))
    gains = 1 / np.log2(np.arange(_DEPTH) + 2)
    ndcg, mrr, query_rows = [], [], []
    for rows in np.split(order, np.flatnonzero(np.diff(query[order])) + 1):
        if (hits := relevant[rows]).any() and not hits.all():
            query_rows.append(rows.min())
            ndcg.append(gains[np.flatnonzero(hits[:_DEPTH])].sum() / gains[: hits.sum()].sum())
            mrr.append(hits[:_DEPTH].any() / (hits.argmax() + 1))
    if mrr:
        result |= {f"ndcg@{_DEPTH}": Outcomes.mean(ndcg, query_rows), f"mrr@{_DEPTH}": Outcomes.mean(mrr, query_rows)}
    return result
