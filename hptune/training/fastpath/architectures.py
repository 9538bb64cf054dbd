"""One adapter for each architecture that can be packed.

To add one, describe it in `PACKABLE` under its `model_type`, and subclass `Architecture` where its defaults do not fit.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from hptune.training.fastpath.layout import LayoutOf
from hptune.training.fastpath.patching import patch_attribute, patch_forward


@dataclass(frozen=True)
class Architecture:
    layers: str
    """The path from the backbone to its list of layers."""
    tokenwise: tuple[str, ...] = ()
    """The costly submodules of a layer whose output for one token no other token reads."""
    causal: bool = False
    layers_give_tuples: bool = False

    def supports(self, config: Any) -> bool:
        """An encoder that is configured as a decoder is not packed."""
        return self.causal or not getattr(config, "is_decoder", False)

    def attends_causally(self, config: Any) -> bool:
        return self.causal

    def position_ids(self, config: Any, input_ids: np.ndarray) -> np.ndarray | None:
        """The positions that the model would give a right-padded batch, or None if it takes none."""
        return np.broadcast_to(np.arange(input_ids.shape[1]), input_ids.shape)

    def attention_mask(self, input_ids: Tensor) -> Any:
        """Without a mask, transformers would read the positions back from the device to find the texts' boundaries."""
        return torch.ones_like(input_ids, dtype=torch.bool)

    def windows(self, config: Any, layers: Any) -> dict[nn.Module, int]:
        """The attention modules that see only nearby tokens, and how far they see to each side."""
        return {}

    def patch_layers(self, patches: ExitStack, stack: Any, longest_text: int, layout_of: LayoutOf) -> None:
        """Add whatever else the layers need to run on a packed row."""

    def patch_cross_attention(self, patches: ExitStack, layers: Any) -> list[nn.Module]:
        """Prepare a decoder to attend to a packed encoder output, and return its cross-attention modules."""
        raise NotImplementedError(f"{type(self).__name__} has no packed cross-attention")


def _positions_after(pad_token: int, input_ids: np.ndarray) -> np.ndarray:
    """Positions start after the padding token's id, and skip padding tokens inside a text."""
    counted = input_ids != pad_token
    return counted.cumsum(1) * counted + pad_token


class Roberta(Architecture):
    def position_ids(self, config: Any, input_ids: np.ndarray) -> np.ndarray:
        return _positions_after(config.pad_token_id, input_ids)


class MPNet(Architecture):
    """Its attention does not go through transformers' registry, so it is replaced whole."""

    def position_ids(self, config: Any, input_ids: np.ndarray) -> np.ndarray:
        # The model ignores its config's padding token.
        return _positions_after(1, input_ids)

    def patch_layers(self, patches: ExitStack, stack: Any, longest_text: int, layout_of: LayoutOf) -> None:
        # Positions are relative, so one bias serves every text.
        bias = stack.encoder.compute_position_bias(torch.empty(1, longest_text, device=stack.device))
        patches.enter_context(patch_attribute(stack.encoder, "compute_position_bias", lambda _: bias))

        def attend(attention: Any, states: Tensor, *_: Any, **__: Any) -> tuple[Tensor]:
            shape = -1, attention.num_attention_heads, attention.attention_head_size
            query, key, value = (linear(states).view(shape) for linear in (attention.q, attention.k, attention.v))
            dropout = attention.dropout.p if attention.dropout.training else 0.0
            return (attention.o(layout_of(attention).attend(query, key, value, dropout, None, bias).flatten(1)[None]),)

        for layer in stack.encoder.layer:
            patches.enter_context(patch_forward(layer.attention.attn, partial(attend, layer.attention.attn)))


class ModernBert(Architecture):
    def attention_mask(self, input_ids: Tensor) -> Any:
        """Given one mask for each kind of layer, the model makes none of its own."""
        return {"full_attention": None, "sliding_attention": None}

    def windows(self, config: Any, layers: Any) -> dict[nn.Module, int]:
        return {layer.attn: config.sliding_window for layer in layers if layer.attention_type == "sliding_attention"}


class Gpt2(Architecture):
    def patch_layers(self, patches: ExitStack, stack: Any, longest_text: int, layout_of: LayoutOf) -> None:
        # torch computes the same function in one kernel.
        for layer in stack.h:
            if isinstance(layer.mlp.act, NewGELUActivation):
                patches.enter_context(patch_forward(layer.mlp.act, partial(nn.functional.gelu, approximate="tanh")))


class T5(Architecture):
    """The encoder and the decoder are packed separately."""

    def supports(self, config: Any) -> bool:
        return True

    def attends_causally(self, config: Any) -> bool:
        return config.is_decoder

    def position_ids(self, config: Any, input_ids: np.ndarray) -> None:
        return None

    def patch_layers(self, patches: ExitStack, stack: Any, longest_text: int, layout_of: LayoutOf) -> None:
        # Positions are relative, so one bias serves every text.
        attention = stack.block[0].layer[0].SelfAttention
        # A GPU's fused kernels need it to be contiguous.
        bias = attention.compute_bias(longest_text, longest_text).contiguous()
        patches.enter_context(patch_attribute(attention, "compute_bias", lambda *_, **__: bias))

    def patch_cross_attention(self, patches: ExitStack, layers: Any) -> list[nn.Module]:
        # Given no bias, T5 makes one of zeros that is as long as the whole row.
        forward = layers[0].layer[1].forward

        def with_zero_bias(states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return forward(states, *args, **{**kwargs, "position_bias": states.new_zeros(1, 1, 1, 1)})

        patches.enter_context(patch_forward(layers[0].layer[1], with_zero_bias))
        return [layer.layer[1].EncDecAttention for layer in layers]


_BERT_TOKENWISE = ("attention.self.query", "attention.output", "intermediate", "output")

PACKABLE = {
    "bert": Architecture("encoder.layer", _BERT_TOKENWISE),
    "roberta": Roberta("encoder.layer", _BERT_TOKENWISE),
    "xlm-roberta": Roberta("encoder.layer", _BERT_TOKENWISE),
    "distilbert": Architecture("transformer.layer", ("attention.q_lin", "attention.out_lin", "ffn")),
    "mpnet": MPNet(
        "encoder.layer", ("attention.attn.q", "attention.attn.o", "intermediate", "output"), layers_give_tuples=True
    ),
    "modernbert": ModernBert("layers", ("attn.Wo", "mlp")),
    "gpt2": Gpt2("h", ("attn.c_proj", "mlp"), causal=True),
    "llama": Architecture("layers", ("self_attn.q_proj", "self_attn.o_proj", "mlp"), causal=True),
    "t5": T5("block"),
}
