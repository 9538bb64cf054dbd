"""Hard negatives: for each anchor, the documents that a base model ranks highest and that are not its positives."""

import importlib.util
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives

from hptune.core.errors import BadParameter, missing_extra
from hptune.data.dataset import Dataset
from hptune.data.table import TEXT


def _pairs_and_documents(data: Dataset) -> tuple[pa.Table, set[str]]:
    """Every known positive of the training anchors, from any split, and the texts that may serve as negatives."""
    train = data.splits["train"]
    known = [rows for rows in (*data.splits.values(), data.also_relevant) if rows and "positive" in rows.column_names]
    pairs = pa.concat_tables(rows.select(["anchor", "positive"]) for rows in known)
    pairs = pairs.filter(pc.is_in(pairs["anchor"], train["anchor"].combine_chunks()))
    if data.corpus is not None and data.searches_corpus("train"):
        return pairs, set(data.corpus["text"].to_pylist())
    return pairs, {text for role in data.shapes["train"].texts[1:] for text in train[role].to_pylist()}


def _excluded(pairs: pa.Table) -> dict[str, set[str]]:
    """What is no negative of an anchor: its positives, and its own text."""
    excluded: dict[str, set[str]] = {}
    for anchor, positive in zip(*pairs.to_pydict().values(), strict=True):
        excluded.setdefault(anchor, {anchor}).add(positive)
    return excluded


def check_enough_documents(data: Dataset, count: int) -> None:
    if not importlib.util.find_spec("datasets"):
        raise missing_extra("hard_negatives", "hub")
    pairs, documents = _pairs_and_documents(data)
    if (fewest := len(documents) - max(len(texts & documents) for texts in _excluded(pairs).values())) < count:
        cause = f"is {count}, but an anchor has only {fewest} documents that are not its positives."
        raise BadParameter("hard_negatives", cause, "Lower it.")


def mine(model: SentenceTransformer, data: Dataset, count: int) -> dict[str, list[str]]:
    """Each training anchor's `count` negatives, hardest first. Held-out anchors take no part."""
    check_enough_documents(data, count)
    import datasets

    pairs, documents = _pairs_and_documents(data)
    excluded = _excluded(pairs)
    # The miner searches the positives that it is told of too, and a held-out one must not be trained on.
    pairs = pairs.filter(pc.is_in(pairs["positive"], pa.array(documents, TEXT)))
    mined = mine_hard_negatives(
        datasets.Dataset.from_dict(pairs.to_pydict()),
        model,
        corpus=sorted(documents),
        num_negatives=count,
        output_format="labeled-list",
        verbose=False,
    )
    anchors, texts, _ = mined.to_dict().values()
    found = zip(anchors, texts, strict=True)
    return {anchor: [text for text in ranked if text not in excluded[anchor]][:count] for anchor, ranked in found}


def with_negatives(data: Dataset, negatives: dict[str, list[str]], count: int) -> Dataset:
    """A copy whose training rows have the roles `negative_1` and so on."""
    rows, shape = data.splits["train"], data.shapes["train"]
    roles = tuple(f"negative_{number}" for number in range(1, count + 1))
    for rank, role in enumerate(roles):
        rows = rows.append_column(role, pa.array([negatives[text][rank] for text in rows["anchor"].to_pylist()], TEXT))
    shapes = {**data.shapes, "train": replace(shape, texts=(*shape.texts, *roles))}
    return replace(data, splits={**data.splits, "train": rows}, shapes=shapes)
