"""One adapter for each architecture that can be packed.

To add one, describe it in `PACKABLE` under its `model_type`, and subclass `Architecture` where its defaults do not fit.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from transformers.activations import NewGELUActivation

from hptune.training.fastpath.patching import patch_attribute, patch_forward


@dataclass(frozen=True)
class Architecture:
    layers: str
    """The path from the backbone to its list of layers."""
    tokenwise: tuple[str, ...] = ()
    """The costly submodules of a layer whose output for one token no other token reads."""
    causal: bool = False

    def supports(self, config: Any) -> bool:
        """An encoder that is configured as a decoder is not packed."""
        return self.causal or not getattr(config, "is_decoder", False)

    def attends_causally(self, config: Any) -> bool:
        return self.causal

    def position_ids(self, config: Any, input_ids: np.ndarray) -> np.ndarray | None:
        """The positions that the model would give a right-padded batch, or None if it takes none."""
        return np.broadcast_to(np.arange(input_ids.shape[1]), input_ids.shape)

    def patch_layers(self, patches: ExitStack, layers: Any, longest_text: int) -> None:
        """Add whatever else the layers need to run on a packed row."""

    def patch_cross_attention(self, patches: ExitStack, layers: Any) -> list[nn.Module]:
        """Prepare a decoder to attend to a packed encoder output, and return its cross-attention modules."""
        raise NotImplementedError(f"{type(self).__name__} has no packed cross-attention")


class Roberta(Architecture):
    def position_ids(self, config: Any, input_ids: np.ndarray) -> np.ndarray:
        """Positions start after the padding token's id, and skip padding tokens inside a text."""
        counted = input_ids != config.pad_token_id
        return counted.cumsum(1) * counted + config.pad_token_id


class Gpt2(Architecture):
    def patch_layers(self, patches: ExitStack, layers: Any, longest_text: int) -> None:
        # torch computes the same function in one kernel.
        for layer in layers:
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

    def patch_layers(self, patches: ExitStack, layers: Any, longest_text: int) -> None:
        # Positions are relative, so one bias serves every text.
        attention = layers[0].layer[0].SelfAttention
        # A GPU's fused kernels need it to be contiguous.
        bias = attention.compute_bias(longest_text, longest_text).contiguous()
        patches.enter_context(patch_attribute(attention, "compute_bias", lambda *_, **__: bias))

    def patch_cross_attention(self, patches: ExitStack, layers: Any) -> list[nn.Module]:
        # Given no bias, T5 makes one of zeros that is as long as the whole row.
        def zero_bias(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {**kwargs, "position_bias": args[0].new_zeros(1, 1, 1, 1)}

        patches.enter_context(layers[0].layer[1].register_forward_pre_hook(zero_bias, with_kwargs=True))
        return [layer.layer[1].EncDecAttention for layer in layers]


_BERT_TOKENWISE = ("attention.self.query", "attention.output", "intermediate", "output")

PACKABLE = {
    "bert": Architecture("encoder.layer", _BERT_TOKENWISE),
    "roberta": Roberta("encoder.layer", _BERT_TOKENWISE),
    "xlm-roberta": Roberta("encoder.layer", _BERT_TOKENWISE),
    "distilbert": Architecture("transformer.layer", ("attention.q_lin", "attention.out_lin", "ffn")),
    "gpt2": Gpt2("h", ("attn.c_proj", "mlp"), causal=True),
    "llama": Architecture("layers", ("self_attn.q_proj", "self_attn.o_proj", "mlp"), causal=True),
    "t5": T5("block"),
}
