"""The list of base models, and which of them suit some data."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hptune.data.language import Language


@dataclass(frozen=True)
class BaseModel:
    name: str
    weights: float = 0
    """Millions, without the embedding tables. 0 for a model that the user has listed."""
    licence: str = ""
    multilingual: bool = False
    uses: Sequence[str] = ()
    uses_in_english: Sequence[str] = ()


@functools.cache
def listed() -> list[BaseModel]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return [BaseModel(name, **fields) for name, fields in entries.items()]


def candidates(use: str, language: Language) -> list[BaseModel]:
    """The models to screen, in order of priority."""
    english = [model for model in listed() if use in model.uses and not model.multilingual]
    multilingual = [model for model in listed() if use in model.uses and model.multilingual]
    if language == "unclear":
        return [english[0], multilingual[0], *english[1:], *multilingual[1:]]
    if language == "english":
        return [model for model in listed() if model in english or use in model.uses_in_english]
    return multilingual
