"""The gradient of one optimizer step: accumulated over its batches, and clipped."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hptune.core.errors import is_out_of_memory
from hptune.training.fastpath.lookups import EmbeddingGradients
from hptune.training.hardware import on_device
from hptune.training.learner import Learner
from hptune.training.penalties import Penalty
from hptune.training.usage import Meter


class Accumulator:
    def __init__(self, learner: Learner, penalty: Penalty, scaler: torch.amp.GradScaler, meter: Meter) -> None:
        self._learner, self._penalty, self._scaler, self._meter = learner, penalty, scaler, meter
        self._embeddings = EmbeddingGradients(learner.module if learner.known_code else nn.Module())
        self.max_rows: int | None = None
        """The size of a micro-batch, once a whole batch has run out of memory."""

    def backward(self, batches: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """Computes the gradient that the batches would give as one batch. Returns `loss` and its terms."""
        while True:
            size = self.max_rows or max(map(len, batches))
            pieces = [piece for rows in batches for piece in np.array_split(rows, math.ceil(len(rows) / size))]
            self._learner.module.zero_grad()
            try:
                return self._backward(pieces)
            except Exception as error:
                largest = max(map(len, pieces))
                if not (is_out_of_memory(error) and self._learner.divisible and largest > 1):
                    raise
            self.max_rows = math.ceil(largest / 2)
            print(f"Out of memory with {largest} rows at once. Going on with {self.max_rows}, for the same gradient.")

    def _backward(self, pieces: Sequence[np.ndarray]) -> dict[str, Tensor]:
        device, terms = self._learner.hardware.device, self._learner.terms
        with self._meter.timing("data"):
            batches = [self._learner.load(rows) for rows in pieces]
        weights = np.array([batch.weight for batch in batches], dtype=float).reshape(len(batches), -1)
        shares = (weights / weights.sum(0).clip(1e-12)).astype(np.float32)
        factors = on_device(np.array(list(terms.values()) or [1.0], np.float32), device)
        means = torch.zeros_like(factors)
        for batch, share in zip(batches, shares, strict=True):
            if share.any():
                with self._embeddings.collecting():
                    weighted_loss = self._learner.loss(batch) * on_device(share, device)
                    self._scaler.scale(weighted_loss @ factors).backward()
                means += weighted_loss.detach()
        losses = {"loss": means @ factors, **dict(zip(terms, means, strict=False))}
        if self._penalty.active and (penalty := self._penalty()).requires_grad:
            self._scaler.scale(penalty).backward()
            losses["penalty"] = penalty.detach().reshape(()).to(means)
        self._meter.count(sum(map(len, pieces)), sum(batch.tokens for batch in batches))
        return losses


def clip_gradients(weights: Sequence[nn.Parameter], max_norm: float, device: torch.device) -> None:
    foreach = device.type != "mps"
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None], foreach=foreach)
    # torch multiplies every gradient even by 1, so that a GPU never waits for the norm. A CPU can skip that pass.
    if device.type != "cpu" or not norm + 1e-6 <= max_norm:
        nn.utils.clip_grads_with_norm_(weights, max_norm, norm, foreach=foreach)
