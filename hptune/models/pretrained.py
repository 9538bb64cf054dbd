"""Loads transformers models, and applies the parameters that belong to any of them."""

import copy
import functools
import json
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel

from hptune.core.errors import BadParameter, CannotLoad, one_line
from hptune.models.hub_access import access_advice
from hptune.models.model_files import reset_tokenizer
from hptune.training.large_models import SharedModel
from hptune.training.randomness import isolated


@contextmanager
def loading(name: str, parameter: str = "model") -> Iterator[None]:
    """Turns whatever loading a model raises into CannotLoad."""
    try:
        # Weights that the files lack are drawn at random, and must come out the same in every worker.
        with isolated(torch.device("cpu")):
            yield
    except BadParameter:
        raise
    except Exception as error:
        fix = access_advice(name, error) or "Check the name or the folder."
        if "trust_remote_code" in str(error):
            fix = "It brings its own code: if you trust that, add `trust_remote_code: true`."
        elif "Unrecognized configuration class" in str(error):
            fix = "Choose a model of the kind that this task needs."
        raise CannotLoad(parameter, f"names {name}, which does not load ({one_line(error)}).", fix) from error


@functools.cache
def weight_count(location: str, trust_remote_code: bool) -> int:
    """From the config alone. It is 0 for a model without a usable config, which is left for the loader to judge."""
    try:
        config = AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
        with torch.device("meta"), isolated(torch.device("cpu")):
            return AutoModel.from_config(config, trust_remote_code=trust_remote_code).num_parameters()
    except Exception:
        return 0


def for_reuse(model: nn.Module, dtype: torch.dtype) -> "CachedModel | SharedModel":
    return SharedModel(model) if dtype == torch.bfloat16 else CachedModel(model)


class CachedModel:
    """A loaded model that hands out copies. Its weights are kept in a temporary file, not in the worker's memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._shapes = model, []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for weight in model.parameters():
            self._shapes.append(weight.shape)
            self._file.write(_as_bytes(weight.detach().contiguous()))
            weight.data = weight.new_empty(0)

    def copy(self) -> Any:
        model = copy.deepcopy(self._model)
        self._file.seek(0)
        for weight, shape in zip(model.parameters(), self._shapes, strict=True):
            weight.data = weight.new_empty(shape)
            self._file.readinto(_as_bytes(weight.detach()))
        return model


def _as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def load_as_fp32(folder: Path) -> None:
    """For a model saved with frozen weights in bf16. Loading it in bf16 would round away much of what it learned."""
    for file in folder.rglob("config.json"):
        if (config := json.loads(file.read_text())).get("dtype") == "bfloat16":
            file.write_text(json.dumps(_in_fp32(config), indent=2) + "\n")


def _in_fp32(config: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _in_fp32(part) for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | {"dtype": "float32"}


def init_linear(layer: nn.Linear, config: Any) -> None:
    nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def disable_activation_checkpointing(model: Any) -> None:
    """A config may ask for it, but it has to be set up for the fast path, and only the study file turns it on."""
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        model.gradient_checkpointing_disable()


def set_padding_side(tokenizer: Any, side: str) -> None:
    """Sets the side so that a saved copy has it too, whatever its class or its tokenizer.json would choose."""
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side


def prepare_to_save(tokenizer: Any) -> None:
    """The saved copy pads nothing unless it is asked to, and truncates at the tokenizer's limit."""
    tokenizer.init_kwargs.pop("max_length", None)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        reset_tokenizer(backend, tokenizer.model_max_length, tokenizer.truncation_side)


def fills_masks(config: Any, tokenizer: Any) -> bool:
    """Whether it is a masked language model. A mask token alone does not tell, since Gemma's tokenizer has one."""
    has_head = type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in getattr(config, "auto_map", {})
    return has_head and tokenizer.mask_token is not None


def sees_next_token(config: Any) -> bool:
    """Whether a decoder's architecture is set up as an encoder, as in EmbeddingGemma."""
    config = config.get_text_config()
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return is_bidirectional or not getattr(config, "is_causal", True)


def max_positions(backbone: Any) -> int | None:
    """The most tokens that a model can read."""
    limit = getattr(backbone.config, "max_position_embeddings", None)
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    # RoBERTa and MPNet count positions from after the padding token's id.
    reserved = getattr(table, "padding_idx", None)
    return None if limit is None or limit < 0 else limit - (0 if reserved is None else reserved + 1)


def check_length(backbone: Any, length: int, name: str, parameter: str = "max_length") -> None:
    if (limit := max_positions(backbone)) and length > limit:
        raise BadParameter(parameter, f"is {length}, but {name} has only {limit} positions.", "Lower it.")


def set_dropout(model: nn.Module, rate: float | None, name: str) -> None:
    if rate is None:
        return
    rates: list[tuple[Any, str]] = [(module, "p") for module in model.modules() if isinstance(module, nn.Dropout)]
    # Some attention layers keep their rate as a plain number, and the export's config must show the rate too.
    configs = [module.config for module in model.modules() if hasattr(module, "base_model_prefix")]
    for holder in (*model.modules(), *configs):
        numbers = [key for key, value in vars(holder).items() if type(value) in (int, float)]
        rates += [(holder, key) for key in numbers if "dropout" in key or key.endswith("pdrop")]
    if not rates:
        raise BadParameter("dropout", f"has no effect on {name}, which has no dropout.", "Remove it.")
    for holder, key in rates:
        setattr(holder, key, rate)
