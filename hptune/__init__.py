"""Hyperparameter search for fine-tuning, on Optuna."""

from typing import TYPE_CHECKING, Any

from hptune.config.errors import HptuneError, InputError

if TYPE_CHECKING:
    from hptune.api import Result, load, run

__all__ = ["HptuneError", "InputError", "Result", "load", "run"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `hptune --help` and the training child do not pay for Optuna.
    if name in __all__:
        from hptune import api

        return getattr(api, name)
    raise AttributeError(f"module 'hptune' has no attribute {name!r}")
