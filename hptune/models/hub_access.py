"""Advice for a model that the Hugging Face Hub withholds."""

from collections.abc import Iterator

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN, on every machine that trains"
REACH_THE_HUB = "Run again when the Hub can be reached. Logging in, or setting HF_TOKEN, raises its rate limit."


def access_advice(name: str, error: BaseException) -> str | None:
    """The libraries give this advice too, but only after the first line of their messages."""
    for cause in _causes(error):
        if isinstance(cause, GatedRepoError):
            return f"It is gated: ask for access at https://huggingface.co/{name}, then {_LOG_IN}."
        if isinstance(cause, RepositoryNotFoundError):
            return f"Check the name or the folder. If the model is private, {_LOG_IN}."
        if isinstance(cause, LocalEntryNotFoundError):
            return f"It is neither a folder nor in this machine's cache. Check the name or the folder. {REACH_THE_HUB}"
    return None


def is_out_of_reach(error: BaseException) -> bool:
    """Whether a file was needed from a Hub that gave no answer. Offline, the libraries may only call it missing."""
    kind = OSError if constants.HF_HUB_OFFLINE else LocalEntryNotFoundError
    return any(isinstance(cause, kind) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
