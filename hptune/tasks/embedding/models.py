"""Loads sentence-transformers models and applies the parameters that belong to them."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import nn

from hptune.config.errors import one_line
from hptune.config.paths import model_folder
from hptune.training.randomness import isolated

_CPU = torch.device("cpu")


class Unsuitable(ValueError):
    """A parameter's value cannot work with this model or this data."""

    def __init__(self, parameter: str, reason: str) -> None:
        super().__init__(f"{parameter} {reason}")
        self.parameter, self.reason = parameter, reason


class Unloadable(Unsuitable):
    """It may load on another machine, or later."""


class Models:
    """Reads each pretrained model once, and hands out copies."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder, self._trust = folder, trust_remote_code
        self._loaded: dict[str, SentenceTransformer] = {}

    def fresh(self, name: str, parameter: str = "model") -> SentenceTransformer:
        if name not in self._loaded:
            self._loaded[name] = self.load(str(model_folder(name, self._folder) or name), name, parameter)
        return copy.deepcopy(self._loaded[name])

    def load(self, location: str, name: str, parameter: str = "model") -> SentenceTransformer:
        try:
            # Weights that the files lack are drawn at random, and must come out the same in every worker.
            with isolated(_CPU):
                model = SentenceTransformer(
                    location, device="cpu", trust_remote_code=self._trust, model_kwargs={"dtype": torch.float32}
                )
        except Exception as error:
            fix = "Check the name or the folder."
            if "trust_remote_code" in str(error):
                fix = "It brings its own code: if you trust that, add `trust_remote_code: true`."
            raise Unloadable(parameter, f"names {name}, which does not load ({one_line(error)}). {fix}") from error
        # encode_document means to fall back on these, but finds an empty `document` prompt first.
        stored = filter(None, map(model.prompts.get, ("document", "passage", "corpus")))
        model.prompts["document"] = next(stored, "")
        for module in _transformers(model):
            if module.tokenizer is not None and module.tokenizer.pad_token is None:
                module.tokenizer.pad_token = module.tokenizer.eos_token
            if (limit := _positions(module)) and module.max_seq_length > limit:
                module.max_seq_length = limit
        return model


def configure(model: SentenceTransformer, settings: Mapping[str, Any]) -> None:
    if (length := settings.get("max_length")) is not None:
        _set_max_length(model, length, settings["model"])
    if (rate := settings.get("dropout")) is not None:
        _set_dropout(model, rate, settings["model"])


def _transformers(model: SentenceTransformer) -> list[Transformer]:
    return [module for module in model.modules() if isinstance(module, Transformer)]


def _positions(module: Transformer) -> int | None:
    limit = getattr(module.model.config, "max_position_embeddings", None)
    table = getattr(getattr(module.model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and MPNet count positions from after the padding token's id.
    reserved = getattr(table, "padding_idx", None)
    return None if limit is None or limit < 0 else limit - (0 if reserved is None else reserved + 1)


def _set_max_length(model: SentenceTransformer, length: int, name: str) -> None:
    if not _transformers(model):
        raise Unsuitable("max_length", f"has no effect on {name}, which cuts no text. Remove it.")
    for module in _transformers(model):
        if (limit := _positions(module)) and length > limit:
            raise Unsuitable("max_length", f"is {length}, but {name} has only {limit} positions. Lower it.")
        module.max_seq_length = length
        module.query_length = module.query_length and min(module.query_length, length)
        module.document_length = module.document_length and min(module.document_length, length)


def _set_dropout(model: SentenceTransformer, rate: float, name: str) -> None:
    layers = [module for module in model.modules() if isinstance(module, nn.Dropout)]
    # Some attention layers keep their rate as a plain number, and the export's config should tell the truth.
    holders = [*model.modules(), *(module.model.config for module in _transformers(model))]
    numbers = [
        (holder, key)
        for holder in holders
        for key, value in vars(holder).items()
        if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float)
    ]
    if not layers and not numbers:
        raise Unsuitable("dropout", f"has no effect on {name}, which has no dropout. Remove it.")
    for layer in layers:
        layer.p = rate
    for holder, key in numbers:
        setattr(holder, key, rate)
