"""Loads the user's data sets for the torch task, and fingerprints their examples."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hptune.config.document import Document
from hptune.config.schema import DataSpec
from hptune.core.errors import InputError, one_line
from hptune.core.user_code import is_reference, load_object
from hptune.data.dataset import SPLITS
from hptune.runners.user_calls import work_in
from hptune.training.randomness import seed_all

_MAX_FINGERPRINTS = 5000
_REREAD_EXAMPLES = 200


def load_datasets(spec: DataSpec, document: Document) -> dict[str, Any]:
    """What each function under `data` returns, with the global generators seeded by `data.seed`."""
    work_in(document.folder)
    return {split: _load_dataset(spec, document, split) for split in SPLITS if getattr(spec, split)}


def _load_dataset(spec: DataSpec, document: Document, split: str) -> Any:
    reference, place = getattr(spec, split), document.place("data", split)
    if not is_reference(reference):
        cause = f"data.{split} should name a function that returns your data set, as file.py:name."
        raise InputError(cause, place=place)
    place = f"{place}: data.{split}"
    seed_all(spec.seed)
    dataset = load_object(reference, document.folder)
    seed_all(spec.seed)
    try:
        if callable(dataset):
            dataset = dataset(split=split) if "split" in inspect.signature(dataset).parameters else dataset()
    except Exception as error:
        raise InputError(f"{reference} raised {one_line(error)}.", "Fix that and run again.", place=place) from error
    if isinstance(dataset, tuple) and dataset and all(isinstance(part, np.ndarray | torch.Tensor) for part in dataset):
        if len({len(part) for part in dataset}) > 1:
            cause = f"the arrays that {reference} returns differ in length."
            raise InputError(cause, "Give each a row per example.", place=place)
        dataset = TensorDataset(*map(torch.as_tensor, dataset))
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, DataLoader | IterableDataset | Mapping | str):
        cause = f"{reference} gives {type(dataset).__name__}, but hptune makes the batches itself."
        fix = "Return a data set with a length and an index, a list of examples, or a tuple of arrays."
        raise InputError(cause, fix, place=place)
    return dataset


def fingerprints(spec: DataSpec, document: Document) -> dict[str, list[str]]:
    """A text for each example that changes when the example does. In a large set, only some are read."""
    result = {}
    for split, examples in load_datasets(spec, document).items():
        indices = np.unique(np.linspace(0, len(examples) - 1, min(len(examples), _MAX_FINGERPRINTS)).astype(int))
        try:
            digests = {index: _fingerprint(examples, index) for index in indices.tolist()}
            # Examples drawn from an unseeded generator would never look the same twice.
            if any(_fingerprint(examples, index) != digests[index] for index in list(digests)[:_REREAD_EXAMPLES]):
                digests = {}
        except Exception as error:
            cause = f"reading an example raised {one_line(error)}."
            raise InputError(cause, "Fix that and run again.", place=document.place("data", split)) from error
        result[split] = [digests.get(index, f"{split} {index}") for index in range(len(examples))]
    return result


def _fingerprint(examples: Any, index: int) -> str:
    seed_all(0)
    return xxhash.xxh3_64_hexdigest(_as_bytes(examples[index]))


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return b"\0".join(map(_as_bytes, value))
    if torch.is_tensor(value):
        value = value.detach().cpu().to_dense().double()
    if isinstance(value, str | bytes | int | None):
        return repr(value).encode()
    array = np.asarray(value)
    return type(value).__name__.encode() if array.dtype == object else array.tobytes()
