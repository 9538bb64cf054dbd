"""Hyperparameter search for fine-tuning, on Optuna."""

# This file runs before the command line can handle Ctrl-C, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from hptune.api import Result, load, run
    from hptune.core.errors import HptuneError, InputError
    from hptune.tasks.hf_trainer.callback import TrainerCallback

__all__ = ["HptuneError", "InputError", "Result", "TrainerCallback", "load", "run"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `hptune --help` and the training child do not pay for Optuna or torch.
    if name in ("HptuneError", "InputError"):
        from hptune.core import errors

        return getattr(errors, name)
    if name == "TrainerCallback":
        from hptune.tasks.hf_trainer.callback import TrainerCallback

        return TrainerCallback
    if name in __all__:
        import warnings

        # In a notebook without widgets, importing Optuna warns about progress bars that hptune does not use.
        warnings.filterwarnings("ignore", "IProgress not found")
        from hptune import api

        return getattr(api, name)
    raise AttributeError(f"module 'hptune' has no attribute {name!r}")
