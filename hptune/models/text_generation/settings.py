"""Writes the `generation.*` parameters into a model, so that its export generates as it was scored."""

from typing import Any

from transformers import GenerationConfig

from hptune.config.space import Settings, Space, arguments
from hptune.core.errors import BadParameter, one_line, suggestion

SPARE_TOKENS = 8
"""By default, a generated text may be this much longer than the longest training target."""
_UNSUPPORTED_OPTIONS = ("num_return_sequences", "return_dict_in_generate")
"""With these, `generate` would not return one text for each row."""


def generation_options(settings: Settings, space: Space, saved: bool) -> dict[str, Any]:
    """The fields of `GenerationConfig` that the study sets. Where one is searched, saved weights bring their own."""
    options = arguments(settings, "generation")
    options.pop("batch_size", None)
    valid = [name for name in vars(GenerationConfig()) if name[0] != "_" and name not in _UNSUPPORTED_OPTIONS]
    for name in options.keys() - set(valid):
        raise BadParameter(f"generation.{name}", "is not a setting of generation.", suggestion(name, valid))
    return {name: value for name, value in options.items() if not (saved and space.varies(f"generation.{name}"))}


def set_options(config: GenerationConfig, options: dict[str, Any]) -> None:
    for name, value in options.items():
        setattr(config, name, value)
    try:
        config.validate(strict=True)
    except (ValueError, TypeError) as error:
        why = next((line.strip("- ") for line in str(error).splitlines() if line.startswith("-")), one_line(error))
        key = next((name for name in options if f"`{name}`" in why), next(iter(options), None))
        raise BadParameter(f"generation.{key}" if key else "model", f"is refused by transformers: {why}") from error
