"""Sequence packing: runs a transformer on a batch's real tokens only, laid end to end in one row.

Batches are drawn first and packed afterwards, so in-batch negatives stay what the sampler chose.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hptune.training.fastpath import frozen
from hptune.training.fastpath.architectures import PACKABLE
from hptune.training.fastpath.attention import IMPLEMENTATION, Unsupported, refuse_unknown_options
from hptune.training.fastpath.layout import Layout
from hptune.training.fastpath.patching import patch_attribute, patch_forward
from hptune.training.hardware import on_device
from hptune.training.sequences import TokenBatch

_ROW_MULTIPLE = 8
"""A row is filled up to a multiple of this, because a CPU's kernels are compiled and cached for each shape."""


def can_pack(stack: Any) -> bool:
    """`stack` is a backbone, or the encoder or the decoder of one that has both."""
    config = getattr(stack, "config", None)
    # A model that brings its own code may call itself bert and be something else.
    if config is None or config.model_type not in PACKABLE or not type(stack).__module__.startswith("transformers."):
        return False
    architecture = PACKABLE[config.model_type]
    return (
        hasattr(stack, architecture.layers.partition(".")[0])
        and getattr(config, "is_causal", None) in (None, architecture.causal)
        and not getattr(config, "chunk_size_feed_forward", None)
        and architecture.supports(config)
    )


def is_causal(config: Any) -> bool:
    return config.model_type in PACKABLE and PACKABLE[config.model_type].causal


def without_padding(
    stack: Any, batch: TokenBatch, read: np.ndarray | None = None, memory: TokenBatch | None = None
) -> AbstractContextManager[None]:
    """Patch the stack to run this batch packed, whatever head calls it.

    The output has the padded layout. It is valid at the tokens that `read` marks, or by default at all real tokens.
    For a decoder, `memory` is the batch that its encoder was given.
    """
    # A text with no token would attend to nothing.
    has_empty_text = not batch.lengths.all() or (memory is not None and not memory.lengths.all())
    if not can_pack(stack) or has_empty_text:
        return nullcontext()

    def forward(
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """The ids and the masks are ignored, because `batch` and `memory` hold the same on the host."""
        refuse_unknown_options(options)
        row = _PackedRow(stack, batch)
        with ExitStack() as patches:
            runs_layers = row.skip_frozen_layers(patches) < len(row.layers)
            if read is not None and runs_layers:
                row.narrow_last_layer(patches, read)
            output = row.run(memory, encoder_hidden_states)
        if runs_layers and not row.attention_was_called:
            reason = "transformers ignores the packed attention function, so texts would see each other"
            raise Unsupported.because(reason)
        # Padding gets the first token's vector. Whatever reads the output masks it, as it would the padded model's.
        tokens = on_device((np.cumsum(batch.real) - 1) * batch.real.ravel(), row.device)
        hidden = output.last_hidden_state.squeeze(0).index_select(0, tokens).unflatten(0, batch.real.shape)
        pooler = getattr(stack, "pooler", None)
        return type(output)(last_hidden_state=hidden, **({"pooler_output": pooler(hidden)} if pooler else {}))

    return patch_forward(stack, forward)


def _lengths_with_filler(batch: TokenBatch) -> np.ndarray:
    """The texts' lengths, then that of the dummy text which fills up the row."""
    return np.append(batch.lengths, _ROW_MULTIPLE - batch.lengths.sum() % _ROW_MULTIPLE)


class _PackedRow:
    attention_was_called = False

    def __init__(self, stack: Any, batch: TokenBatch) -> None:
        self._stack, self._batch, self._lengths = stack, batch, _lengths_with_filler(batch)
        self._architecture = PACKABLE[stack.config.model_type]
        self.layers, self.device = stack.get_submodule(self._architecture.layers), stack.device

    def _pack(self, padded: np.ndarray) -> Tensor:
        packed = np.pad(padded[self._batch.real], (0, self._lengths[-1]))
        return on_device(packed.astype(np.int64), self.device)[None]

    def _inputs(self) -> dict[str, Tensor]:
        arrays = self._batch.arrays
        inputs = {name: self._pack(arrays[name]) for name in ("input_ids", "token_type_ids") if name in arrays}
        positions = self._architecture.position_ids(self._stack.config, arrays["input_ids"])
        if positions is not None:
            inputs["position_ids"] = self._pack(positions)
        inputs["attention_mask"] = self._architecture.attention_mask(inputs["input_ids"])
        return inputs

    def run(self, memory: TokenBatch | None = None, encoder_states: Tensor | None = None) -> Any:
        stack, config, architecture = self._stack, self._stack.config, self._architecture
        inputs = self._inputs()
        causal, windows = architecture.attends_causally(config), architecture.windows(config, self.layers)
        self_attention = partial(Layout, self._lengths, self._lengths, causal, self.device)
        by_window = {window: self_attention(window) for window in {None, *windows.values()}}
        layouts = {attention: by_window[window] for attention, window in windows.items()}

        def layout_of(attention: nn.Module) -> Layout:
            self.attention_was_called = True
            return layouts.get(attention, by_window[None])

        with ExitStack() as patches:
            architecture.patch_layers(patches, stack, int(self._lengths.max()), layout_of)
            if memory and encoder_states is not None:
                memory_lengths = _lengths_with_filler(memory)
                tokens = on_device(np.pad(np.flatnonzero(memory.real), (0, memory_lengths[-1])), self.device)
                inputs["encoder_hidden_states"] = encoder_states.flatten(0, 1).index_select(0, tokens)[None]
                layout = Layout(self._lengths, memory_lengths, False, self.device)
                layouts |= dict.fromkeys(architecture.patch_cross_attention(patches, self.layers), layout)
            # The warning would read the ids back from the device.
            patches.enter_context(patch_attribute(stack, "warn_if_padding_and_no_attention_mask", lambda *_: None))
            # The pooler runs later, on the padded layout.
            if pooler := getattr(stack, "pooler", None):
                patches.enter_context(patch_forward(pooler, lambda _: None))
            patches.enter_context(patch_attribute(config, "_attn_implementation_internal", IMPLEMENTATION))
            return type(stack).forward(stack, **inputs, use_cache=False, layout_of=layout_of)

    def narrow_last_layer(self, patches: ExitStack, read: np.ndarray) -> None:
        """Run the last layer's tokenwise submodules only at the tokens that are read."""
        tokens = on_device(np.flatnonzero(read[self._batch.real]), self.device)
        for name in self._architecture.tokenwise:
            module = self.layers[-1].get_submodule(name)
            patches.enter_context(patch_forward(module, partial(_forward_at, tokens, module.forward)))

    def skip_frozen_layers(self, patches: ExitStack) -> int:
        """Use cached activations for the frozen layers. Returns how many layers are skipped."""
        cache = frozen.cache_of(self._stack)
        if not (cache and self._batch.origin):
            return 0
        compute = partial(_frozen_layers_output, self._stack, cache.depth)
        states = cache.output(self._batch, compute, self._stack.config.hidden_size, self.device)
        with_filler = nn.functional.pad(states, (0, 0, 0, int(self._lengths[-1])))[None]
        for layer in self.layers[: cache.depth]:
            patches.enter_context(patch_forward(layer, lambda *_, **__: self.layer_output(with_filler)))
        return cache.depth

    def layer_output(self, states: Tensor) -> Tensor | tuple[Tensor]:
        return (states,) if self._architecture.layers_give_tuples else states


def _forward_at(tokens: Tensor, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The output of `forward` at these tokens, and zeros elsewhere."""
    outputs = forward(*(states.index_select(1, tokens) for states in inputs))
    return outputs.new_zeros(1, inputs[0].shape[1], outputs.shape[2]).index_copy_(1, tokens, outputs)


def _frozen_layers_output(stack: Any, depth: int, batch: TokenBatch) -> Tensor:
    row, outputs = _PackedRow(stack, batch), []
    with ExitStack() as patches, torch.no_grad():
        patches.enter_context(row.layers[depth - 1].register_forward_hook(lambda _, __, output: outputs.append(output)))
        for layer in row.layers[depth:]:
            patches.enter_context(patch_forward(layer, lambda hidden, *_, **__: row.layer_output(hidden)))
        row.run()
    states = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    return states[0, : batch.lengths.sum()].float()
