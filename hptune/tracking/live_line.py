"""One line of progress that is redrawn in place: in a terminal, or in a notebook's cell."""

from typing import Any

from rich.console import Console
from rich.text import Text


class TerminalLine:
    def __init__(self, console: Console) -> None:
        self._status = console.status("", refresh_per_second=4)

    def show(self, text: str) -> None:
        self._status.update(Text(text, no_wrap=True, overflow="ellipsis"))
        self._status.start()

    def clear(self) -> None:
        self._status.stop()


class NotebookLine:
    """Plain text in a display that is updated, which needs no widgets."""

    def __init__(self) -> None:
        self._display: Any = None

    def show(self, text: str) -> None:
        from IPython.display import display

        if self._display is None:
            self._display = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._display.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self._display:
            self.show("")
