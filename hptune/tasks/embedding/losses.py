"""Builds a loss from its name and its dotted arguments."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import losses
from torch import nn

from hptune.config.parameters import only_when
from hptune.config.space import Settings, arguments
from hptune.core.errors import BadParameter, one_line, suggestion
from hptune.core.objects import is_in_memory
from hptune.core.user_code import is_reference, load_object
from hptune.tasks.embedding.loading import ModelCache
from hptune.tasks.embedding.loss_table import chain

_SUPPLIED = ("model", "embedding_dimension", "num_labels")
_RESERVED = (*_SUPPLIED, "gather_across_devices", "show_progress_bar")
_SIMILARITIES = ("cos_sim", "dot_score", "euclidean_sim", "manhattan_sim")
_PAIRWISE = (*(f"pairwise_{name}" for name in _SIMILARITIES), "pairwise_angle_sim")
_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def _loss_factory(name: str, folder: Path) -> Callable[..., nn.Module]:
    return load_object(name, folder) if is_reference(name) else getattr(losses, name)


def _parameters(factory: Callable[..., nn.Module]) -> dict[str, inspect.Parameter]:
    """The arguments after the first, which is the model."""
    if inspect.isclass(factory):
        return dict(list(inspect.signature(factory.__init__).parameters.items())[2:])
    return dict(list(inspect.signature(factory).parameters.items())[1:])


def _given_arguments(settings: Settings, key: str, names: dict[str, str]) -> Settings:
    """The dotted arguments of the loss at `key`, without those of a loss that it wraps."""
    given = arguments(settings, key)
    wraps = f"{key}.loss" in names
    return {name: value for name, value in given.items() if not (wraps and name.partition(".")[0] == "loss")}


def check_arguments(settings: Settings, shape: str, folder: Path) -> None:
    names = chain(settings, shape)
    for key, name in names.items():
        parameters = _parameters(_loss_factory(name, folder))
        named = {argument: parameter for argument, parameter in parameters.items() if parameter.kind not in _VARIADIC}
        takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values())
        given = _given_arguments(settings, key, names)
        for argument in given:
            dotted = f"{key}.{argument}"
            if argument in _RESERVED and not is_reference(name):
                raise BadParameter(dotted, "is decided by hptune and would have no effect.", "Remove it.")
            if argument == "hardness_strength" and given[argument] and not given.get("hardness_mode"):
                raise BadParameter(dotted, f"has no effect without {key}.hardness_mode.", "Add that, or remove it.")
            if argument not in named and not takes_any:
                hint = suggestion(argument, [option for option in named if option not in _RESERVED])
                if inner := names.get(f"{key}.loss"):
                    hint += f" Arguments of the inner {inner} are written {key}.loss.{argument}."
                raise BadParameter(dotted, f"is not an argument of {name}.", f"{hint} {only_when(dotted, key, 'NAME')}")
        for argument, parameter in named.items():
            supplied = argument in given or argument in _SUPPLIED or f"{key}.{argument}" in names
            if parameter.default is parameter.empty and not supplied:
                raise BadParameter(key, f"is {name}, which needs an argument.", f"Add `{key}.{argument}` to `params`.")


def build_loss(
    model: SentenceTransformer, settings: Settings, shape: str, classes: int, models: ModelCache, folder: Path
) -> nn.Module:
    names = chain(settings, shape)
    loss = None
    for key, name in reversed(names.items()):
        factory = _loss_factory(name, folder)
        parameters = _parameters(factory)
        defaults = {arg.name: arg.default for arg in parameters.values() if arg.default is not arg.empty}
        supplied = {"embedding_dimension": model.get_embedding_dimension(), "num_labels": classes, "loss": loss}
        options = {argument: value for argument, value in supplied.items() if argument in parameters and value}
        for argument, value in _given_arguments(settings, key, names).items():
            if is_reference(value) and (not is_reference(name) or ".py:" in value or is_in_memory(value)):
                value = load_object(value, folder)
            elif argument == "guide" and isinstance(value, str):
                value = models.copy(value, f"{key}.guide").requires_grad_(False)
            elif callable(defaults.get(argument)) and not is_reference(name):
                value = _function_by_name(f"{key}.{argument}", value, defaults[argument])
            options[argument] = value
        try:
            loss = factory(model, **options)
        except Exception as error:
            if is_reference(name):
                raise
            cause = f"is {name}, which refuses its arguments ({one_line(error)})."
            raise BadParameter(key, cause, "Change them.") from error
    if not isinstance(loss, nn.Module):
        raise BadParameter("loss", f"is {names['loss']}, which gives no torch.nn.Module.", "Subclass that.")
    return loss


def _function_by_name(key: str, value: Any, default: Any) -> Any:
    """A function given by name, from the same family as the argument's default."""
    if isinstance(default, nn.Module):
        wants_loss = type(default).__name__.endswith("Loss")
        classes = inspect.getmembers(nn, lambda member: inspect.isclass(member) and issubclass(member, nn.Module))
        options = {name: module for name, module in classes if name.endswith("Loss") == wants_loss}
    elif "." in default.__qualname__:
        family = getattr(sys.modules[default.__module__], default.__qualname__.partition(".")[0])
        options = {name: getattr(family, name) for name in vars(family) if not name.startswith("_")}
    else:
        names = _PAIRWISE if default.__name__ in _PAIRWISE else _SIMILARITIES
        options = {name: getattr(util, name) for name in names}
    for name, function in options.items():
        if str(value).lower() in (name.lower(), name.lower().removesuffix("_distance").removeprefix("pairwise_")):
            return function() if inspect.isclass(function) else function
    raise BadParameter(key, f"has no function named {value}.", suggestion(value, options))
