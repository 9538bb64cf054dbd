"""The fast path: a forward pass for a model's first module that skips padding.

It takes and returns the padded layout, so pooling and every loss work unchanged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from hptune.tasks.embedding.tokens import PER_TOKEN, Features
from hptune.training.hardware import Hardware
from hptune.training.packing import can_pack, chunked, packed

_READY = "hptune_token_embeddings"


class FastForward:
    # A class and not a closure, so that a loss which copies the model gets a copy bound to the new weights.

    def __init__(self, module: Any, hardware: Hardware, plain: bool) -> None:
        self.module = module
        self.hardware = hardware
        self.path = "padded" if not plain else "packed" if can_pack(self.module.model.config) else "chunked"

    @classmethod
    def install(cls, model: SentenceTransformer, hardware: Hardware, plain: bool) -> "FastForward":
        model[0].forward = forward = cls(model[0], hardware, plain)
        return forward

    def __call__(self, features: Features, **options: Any) -> Features:
        if _READY in features:
            features["token_embeddings"] = features[_READY]
        elif self.path == "padded" or self.module.model.config.output_hidden_states:
            return self._stock(features, **options)
        else:
            features["token_embeddings"] = self._unpadded(features)
        return features

    def prefetch(self, columns: Sequence[Features]) -> None:
        """Runs all columns of a batch in one pass. The loss then finds each column's result ready."""
        if self.path == "padded":
            return
        widths = [column["input_ids"].shape[1] for column in columns]
        joined = {
            name: torch.cat(
                [nn.functional.pad(column[name], (0, max(widths) - column[name].shape[1])) for column in columns]
            )
            for name in PER_TOKEN
            if name in columns[0]
        }
        hidden = self._unpadded({**columns[0], **joined})
        for column, width, own in zip(columns, widths, hidden.chunk(len(columns)), strict=True):
            column[_READY] = own[:, :width]

    def _unpadded(self, features: Features) -> Tensor:
        def encode(inputs: dict[str, Tensor]) -> Tensor:
            return self._stock({**inputs, "modality": features.get("modality", "text")})["token_embeddings"]

        inputs = {name: features[name] for name in PER_TOKEN if name in features}
        return packed(encode, inputs, self.module.model.config) if self.path == "packed" else chunked(encode, inputs)

    def _stock(self, features: Features, **options: Any) -> Features:
        # Only the encoder runs at reduced precision, and only in training. Pooling, losses and scores are fp32,
        # so a recorded score is the one that the export gives.
        if not self.module.training:
            return type(self.module).forward(self.module, features, **options)
        with self.hardware.autocast():
            features = type(self.module).forward(self.module, features, **options)
        for name in ("token_embeddings", "sentence_embedding"):
            if name in features:
                features[name] = features[name].float()
        return features
