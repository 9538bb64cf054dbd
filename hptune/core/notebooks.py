"""Tells whether hptune runs in an interactive session, without importing IPython."""

import sys
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    """In a Jupyter kernel, whichever program shows it."""
    return hasattr(_shell(), "kernel")


def is_interactive() -> bool:
    """In a notebook or at a Python prompt, where ending the process would lose the user's variables."""
    return _shell() is not None or hasattr(sys, "ps1")
