"""Metrics of predicted classes, labels and numbers."""

import numpy as np
import pyarrow as pa
from scipy import stats
from sklearn import metrics

_DEPTH = 10


def of_classes(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    return {
        "accuracy": float(np.mean(predicted == wanted)),
        "macro_f1": float(metrics.f1_score(wanted, predicted, average="macro", zero_division=0)),
        "matthews": float(metrics.matthews_corrcoef(wanted, predicted)),
    }


def of_label_sets(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """`wanted` may have more columns: labels that the model has no output for."""
    predicted, wanted = np.pad(predicted, ((0, 0), (0, wanted.shape[1] - predicted.shape[1]))), wanted.astype(bool)
    both, either = 2 * (predicted & wanted).sum(0), predicted.sum(0) + wanted.sum(0)
    return {
        "macro_f1": float(np.mean(both / either.clip(1))),
        "micro_f1": float(both.sum() / max(1, either.sum())),
        "accuracy": float(np.mean((predicted == wanted).all(1))),
    }


def correlations(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    return {
        "spearman": float(stats.spearmanr(wanted, predicted).statistic),
        "pearson": float(stats.pearsonr(wanted, predicted).statistic),
    }


def of_numbers(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    errors = predicted - wanted
    return {**correlations(predicted, wanted), "mse": float(np.mean(errors**2)), "mae": float(np.mean(abs(errors)))}


def of_rankings(scores: np.ndarray, relevant: np.ndarray, queries: pa.ChunkedArray | None) -> dict[str, float]:
    """With `queries`, each query's rows are also ranked among themselves, if some are relevant and some not."""
    result = {"average_precision": float(metrics.average_precision_score(relevant, scores))}
    if queries is None:
        return result
    query = queries.combine_chunks().dictionary_encode().indices.to_numpy()
    # Among equal scores the relevant row comes last, so that a constant model gains nothing from the file's order.
    order = np.lexsort((relevant, -scores, query))
    gains = 1 / np.log2(np.arange(_DEPTH) + 2)
    ndcg, mrr = [], []
    for hits in np.split(relevant[order], np.flatnonzero(np.diff(query[order])) + 1):
        if hits.any() and not hits.all():
            ndcg.append(gains[np.flatnonzero(hits[:_DEPTH])].sum() / gains[: hits.sum()].sum())
            mrr.append(hits[:_DEPTH].any() / (hits.argmax() + 1))
    return result | ({f"ndcg@{_DEPTH}": float(np.mean(ndcg)), f"mrr@{_DEPTH}": float(np.mean(mrr))} if mrr else {})
