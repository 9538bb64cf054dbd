"""Advice for a model that the Hugging Face Hub withholds."""

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN, on every machine that trains"


def access_advice(name: str, error: BaseException | None) -> str | None:
    """The libraries give this advice too, but only after the first line of their messages."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return f"It is gated: ask for access at https://huggingface.co/{name}, then {_LOG_IN}."
        if isinstance(error, RepositoryNotFoundError):
            return f"Check the name or the folder. If the model is private, {_LOG_IN}."
        error = error.__cause__ or error.__context__
    return None
