"""Makes a transformers model skip work whose result nobody reads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from hptune.training.packing import can_pack, packed


@contextmanager
def answering(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Inside, calling the module calls `forward`."""
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": before} if before else {})


def without_padding(backbone: Any, inputs: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Inside, the backbone packs these inputs when it is called, whatever head is around it."""
    if not can_pack(backbone.config) or inputs["attention_mask"].float().mean() > 0.9:
        return nullcontext()

    def forward(*_: Any, **__: Any) -> Any:
        outputs = []

        def encode(rows: dict[str, Tensor]) -> Tensor:
            outputs.append(type(backbone).forward(backbone, **rows, use_cache=False))
            return outputs[0].last_hidden_state

        hidden = packed(encode, inputs, backbone.config)
        pooler = getattr(backbone, "pooler", None)
        return type(outputs[0])(last_hidden_state=hidden, **({"pooler_output": pooler(hidden)} if pooler else {}))

    return answering(backbone, forward)


def logits_at(model: Any, inputs: Mapping[str, Tensor], where: Tensor) -> Tensor:
    """A language model's logits at the marked positions. The vocabulary is projected only there."""
    narrowed = []

    def narrow(_: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        narrowed.append(given[0].shape[:-1] == where.shape)
        return (given[0][where][None],) if narrowed[-1] else None

    vocabulary = model.get_output_embeddings()
    with nullcontext() if vocabulary is None else vocabulary.register_forward_pre_hook(narrow):
        logits = model(**inputs, **({"use_cache": False} if model.can_generate() else {})).logits
    return (logits[0] if any(narrowed) else logits[where]).float()
