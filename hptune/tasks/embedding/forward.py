"""The fast path: a forward pass for a model's first module that skips padding.

It takes and returns the padded layout, so pooling and every loss work unchanged.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from hptune.tasks.embedding.tokens import TOKEN_FEATURES, Features, Tokens
from hptune.training.fastpath.chunks import chunked
from hptune.training.fastpath.packing import can_pack, without_padding
from hptune.training.fastpath.patching import patch_forward
from hptune.training.hardware import Hardware
from hptune.training.sequences import TokenBatch

_PREFETCHED = "hptune_token_embeddings"


class FastForward:
    """Replaces the module's `forward`. Unlike a closure, it follows the weights when a loss copies the model."""

    def __init__(self, model: SentenceTransformer, hardware: Hardware, plain: bool, known_code: bool) -> None:
        self.module, self.hardware, self.known_code = model[0], hardware, hardware.fast_path and known_code
        self.path = "padded"
        if plain and hardware.fast_path:
            self.path = "packed" if can_pack(self.module.model) else "chunked"
        pooling: Any = model[1] if len(model) > 1 else None
        self._pools_first_token = type(pooling) is Pooling and pooling.pooling_mode == "cls" and pooling.include_prompt
        # Without the fast path, all that is left to do is to run the library's forward pass under autocast.
        if hardware.fast_path or hardware.precision != "fp32":
            self.module.forward = self

    def __call__(self, features: Features, **options: Any) -> Features:
        if _PREFETCHED in features:
            features["token_embeddings"] = features[_PREFETCHED]
            return features
        if self.skips_padding:
            arrays = {name: features[name].cpu().numpy() for name in TOKEN_FEATURES if name in features}
            real = arrays.pop("attention_mask") > 0
            right_padded = (real[:, 1:] <= real[:, :-1]).all()
            if right_padded:
                features["token_embeddings"] = self._encode_unpadded(TokenBatch(arrays, real), features)
                return features
        return self._library_forward(features, **options)

    def prefetch(self, columns: Sequence[Features], texts: Sequence[tuple[Tokens, np.ndarray]]) -> None:
        """Runs all columns of a batch in one pass, for a caller that reads only their sentence embeddings."""
        if self.skips_padding:
            self.prefetch_batches(columns, [tokens.batch(ids) for tokens, ids in texts])

    def bypassed(self) -> AbstractContextManager[None]:
        """Inside, the model runs the library's own forward pass."""
        return patch_forward(self.module, partial(type(self.module).forward, self.module))

    @property
    def skips_padding(self) -> bool:
        return self.path != "padded" and not self.module.model.config.output_hidden_states

    def prefetch_batches(self, columns: Sequence[Features], batches: Sequence[TokenBatch]) -> None:
        batch = TokenBatch.joined(batches, self.module.tokenizer.pad_token_id)
        first = batch.real & (np.arange(batch.real.shape[1]) == 0)
        hidden = self._encode_unpadded(batch, columns[0], first if self._pools_first_token else None)
        for column, column_batch, states in zip(columns, batches, hidden.chunk(len(columns)), strict=True):
            column[_PREFETCHED] = states[:, : column_batch.real.shape[1]]

    def _encode_unpadded(self, batch: TokenBatch, features: Features, read: np.ndarray | None = None) -> Tensor:
        modality = features.get("modality", "text")

        def encode(inputs: dict[str, Tensor]) -> Tensor:
            return self._library_forward({**inputs, "modality": modality})["token_embeddings"]

        if self.path == "chunked":
            return chunked(encode, batch, self.hardware.device)
        with without_padding(self.module.model, batch, read):
            return encode(batch.tensors(self.hardware.device))

    def _library_forward(self, features: Features, **options: Any) -> Features:
        # Only the encoder runs at reduced precision. Pooling, losses and scores are fp32.
        with self.hardware.computing(self.module.training, self.known_code):
            features = type(self.module).forward(self.module, features, **options)
        for name in ("token_embeddings", "sentence_embedding"):
            if name in features:
                features[name] = features[name].float()
        return features
