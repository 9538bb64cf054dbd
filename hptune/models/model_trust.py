"""Finds, without torch, the settings in a model's folder that would run code or start a download.

`trust_remote_code=False` stops `auto_map`, custom generation and foreign modules. The libraries follow these anyway.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hptune.core.errors import InputError, brief
from hptune.core.files import ADAPTER_CONFIG

KEY_FIX = "If you trust the model, add `trust_remote_code: true`."
FLAG_FIX = "If you trust the model, add --trust-remote-code."

_LOADER_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
"""sentence-transformers hands these to `from_pretrained`, which has switches for unpickling and for kernels."""
_HARMLESS_OPTIONS = {
    *("trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "add_pooling_layer", "use_cache"),
    *("model_max_length", "padding_side", "truncation_side", "do_lower_case", "add_prefix_space", "use_fast"),
}


def refuse_untrusted(folder: Path, fix: str) -> None:
    if cause := why_untrusted(folder):
        raise InputError(f"{cause}.", fix, place=str(folder))


def why_untrusted(folder: Path) -> str | None:
    """The first setting that needs the user's trust, in this folder or in one that it leads to."""
    folders = [folder.resolve()]
    for current in folders:
        named = [current / str(module.get("path")) for module in _objects(_read(current / "modules.json"))]
        for file in sorted(current.glob("*config*.json")):
            if not isinstance(config := _read(file), dict):
                continue
            for key, value, effect in _settings_to_trust(file.name, config):
                shown = file.relative_to(folders[0]) if file.is_relative_to(folders[0]) else file
                return f"{shown} sets {key} to {brief(value)}, which {effect}"
            # The modules of a Router.
            named += [current / name for name in config["types"]] if isinstance(config.get("types"), dict) else []
            for key, name in _other_models(file.name, config):
                if not (other := _on_this_machine(name, config.get("revision"))):
                    return f"{file.name} sets {key} to {brief(name)}, which would have to be downloaded"
                named.append(other)
        folders += {path.resolve() for path in named if path.is_dir()}.difference(folders)
    return None


def _read(file: Path) -> Any:
    """What does not parse is left for the loader to report."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(file.read_bytes())


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every object in a JSON value, since a config holds those of its parts."""
    values = [value]
    for item in values:
        if isinstance(item, dict):
            yield item
        values += item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()


def _settings_to_trust(file_name: str, config: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    for key, value in (setting for part in _objects(config) for setting in part.items()):
        # transformers fetches flash attention too, unless its package is installed.
        if key.endswith(("_implementation", "_implementation_internal")) and re.search("/|flash", str(value)):
            yield key, value, "runs a kernel from the Hub"
        # sentence-transformers would replace it with Tanh, and the embeddings would be wrong.
        if key == "activation_function" and "." in str(value) and not str(value).startswith("torch.nn."):
            yield key, value, "is code from outside torch.nn"
        if key in ("configuration_files", "backbone", "adapters") and "/" in str(value):
            yield key, value, "leads to files elsewhere"
    if file_name.startswith("sentence_"):
        for options in filter(None, map(config.get, _LOADER_OPTIONS)):
            for key in sorted(options.keys() - _HARMLESS_OPTIONS) if isinstance(options, dict) else ():
                yield key, options[key], "changes how the model is loaded"


def _other_models(file_name: str, config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    keys = ["base_model_name_or_path"] if file_name == ADAPTER_CONFIG else []
    keys += ["tokenizer_name_or_path", "processor_name"] if file_name.startswith("sentence_") else []
    return ((key, str(config[key])) for key in keys if config.get(key))


def _on_this_machine(name: str, revision: Any) -> Path | None:
    """A path, or the folder of a Hub model that the user has downloaded before."""
    from huggingface_hub import try_to_load_from_cache

    if name.startswith(("/", "./", "../")) or Path(name).is_dir():
        return Path(name)
    with suppress(ValueError, TypeError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
    return None
