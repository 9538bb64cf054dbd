"""Trains the vectors of a few tokens in a language model whose embeddings and output layer are otherwise frozen.

A base model's chat markers were never trained, and share one vector with its spare tokens. No hidden state can then
make the end token likelier than those, so adapters alone cannot teach the model to stop.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SAME_VECTOR = 0.05
"""A distance, as a share of the median norm. SmolLM2's end of turn is at 0.015 in the base model, and 0.14 if tuned."""
_CHUNK_ROWS = 8192


def untrained_tokens(model: Any, candidates: Sequence[int]) -> list[int]:
    """The tokens whose output vector is another token's, or is zero or the mean, as newly added ones are."""
    table = dict(model.get_output_embeddings().named_parameters())["weight"].detach()
    vectors, distances, norms, total = table[list(candidates)].float(), [], [], torch.zeros((), device=table.device)
    for chunk in map(Tensor.float, table.split(_CHUNK_ROWS)):
        distances.append(torch.cdist(vectors, chunk))
        norms.append(chunk.norm(dim=1))
        total = total + chunk.sum(0)
    distances.append(torch.cdist(vectors, torch.stack([total / len(table), torch.zeros_like(total)])))
    # Each vector is near itself.
    neighbours = (torch.cat(distances, 1) < _SAME_VECTOR * torch.cat(norms).median()).sum(1) - 1
    return [token for token, count in zip(candidates, neighbours.tolist(), strict=True) if count > 0]


class _WithVectors(nn.Module):
    """An embedding table or an output layer, with other vectors for some tokens.

    peft's layer for this copies the whole table in every pass, and rounds the vectors to the table's dtype.
    """

    tokens: Tensor

    def __init__(self, base: Any, tokens: Tensor, vectors: nn.Parameter) -> None:
        super().__init__()
        self.base, self.vectors = base, vectors
        self.register_buffer("tokens", tokens, persistent=False)

    @property
    def weight(self) -> Tensor:
        # Models read its dtype.
        return self.base.weight

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.base(inputs)
        if isinstance(self.base, nn.Embedding):
            matches = inputs[..., None] == self.tokens
            # Gemma scales its embeddings inside the table.
            vectors = self.vectors[matches.int().argmax(-1)] * getattr(self.base, "embed_scale", 1)
            return torch.where(matches.any(-1, keepdim=True), vectors, outputs)
        bias = None if self.base.bias is None else self.base.bias[self.tokens]
        return outputs.index_copy(-1, self.tokens, nn.functional.linear(inputs, self.vectors, bias).to(outputs.dtype))


class TokenVectors:
    """Gives the tokens trainable vectors in each frozen table, in place. Tied tables share theirs.

    Attributes:
        vectors: By the name of the table, or of the first of two tied ones.
    """

    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        self.tokens, self._model, self.vectors = list(tokens), model, dict[str, nn.Parameter]()
        self._tables: dict[nn.Parameter, nn.Parameter] = {}
        self._layers: dict[str, _WithVectors] = {}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for name, layer in [(name, layer) for name, layer in model.named_modules() if layer in ends]:
            if not (table := dict(layer.named_parameters())["weight"]).requires_grad:
                if table not in self._tables:
                    self.vectors[name] = self._tables[table] = nn.Parameter(table[self.tokens].float())
                indices = torch.tensor(self.tokens, device=table.device)
                self._layers[name] = _WithVectors(layer, indices, self._tables[table])
                model.set_submodule(name, self._layers[name])

    @contextmanager
    def merged(self, on_host: bool = False) -> Iterator[None]:
        """Inside, the model has its plain tables, which hold the trained vectors."""
        with ExitStack() as undo:
            for name, layer in self._layers.items():
                undo.callback(self._model.set_submodule, name, layer)
                self._model.set_submodule(name, layer.base)
            for table, vectors in self._tables.items():
                undo.callback(setattr, table, "data", table.data)
                table.data = table.data.to("cpu" if on_host else table.device, torch.float32, copy=True)
                table.data[self.tokens] = vectors.detach().to(table.device)
            yield
