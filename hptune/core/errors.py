"""Errors that are shown to the user as they are, with no traceback."""

import difflib
import reprlib
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

_MAX_LINE_LENGTH = 1000
_MAX_MESSAGE_LENGTH = 20_000
_MAX_PROBLEMS = 50
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 120, 120


def shortened(text: str, limit: int = _MAX_LINE_LENGTH) -> str:
    """Cuts out the middle of a long text, because a message begins with its place and ends with its fix."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def brief(value: object) -> str:
    """`repr` for a message: a long or deeply nested value is cut short."""
    return shortened(_BRIEF.repr(value), 200)


class Problem(NamedTuple):
    """One thing that is wrong. The cause and the fix are whole sentences."""

    place: str
    """A file with its line, a key or a flag. It may be empty."""
    cause: str
    fix: str = ""
    """It names options as flags, which `core.caller` rewords for Python."""
    flag_fix: str | None = None
    """Replaces a fix that names keys of the study file, for `init` and `predict`, which take options instead."""

    def __str__(self) -> str:
        text = f"{self.cause} {self.fix}" if self.fix and not self.cause.endswith("\n") else self.cause + self.fix
        return f"{self.place}: {text}" if self.place else text

    def with_flags(self) -> "Problem":
        return self if self.flag_fix is None else self._replace(fix=self.flag_fix)


class HptuneError(Exception):
    """The work failed. The command line exits with status 1.

    Attributes:
        problems: Everything that is wrong, each with its `place`, `cause` and `fix`.
        place, cause, fix: Those of the first problem.
    """

    exit_status = 1

    def __init__(self, cause: object = "", fix: str = "", *, place: str = "", flag_fix: str | None = None) -> None:
        self.set_problems([Problem(place, str(cause), fix, flag_fix)])

    def set_problems(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        self.place, self.cause, self.fix, _ = self.problems[0]
        self.args = (self._message(),)

    def _message(self) -> str:
        return "\n".join(map(str, self.problems))

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the traceback of the user's own error, if there is one, and none of hptune's."""
        cause = "".join(traceback.format_exception(self.__cause__)).splitlines() if self.__cause__ else []
        return [*cause, f"{type(self).__name__}: {self}"]

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        error = cls()
        error.set_problems(problems)
        return error

    def edited(self, edit: Callable[[str], str]) -> Self:
        """A copy with `edit` applied to each text."""
        return self.of(Problem(*(text and edit(text) for text in problem)) for problem in self.problems)  # type: ignore[arg-type]


class InputError(HptuneError):
    """The study file, the data or an argument is wrong. The command line exits with status 2."""

    exit_status = 2

    def _message(self) -> str:
        # Any name or value that a message quotes is the user's, and may be of any length.
        lines = [shortened(line) for problem in self.problems[:_MAX_PROBLEMS] for line in str(problem).split("\n")]
        if len(self.problems) > _MAX_PROBLEMS:
            lines.append(f"... and {len(self.problems) - _MAX_PROBLEMS} more.")
        return shortened("\n".join(lines), _MAX_MESSAGE_LENGTH)


class BadParameter(ValueError):
    """A parameter's value cannot work with this model or this data. The cause is a sentence that follows its name."""

    def __init__(self, parameter: str, cause: str, fix: str = "") -> None:
        super().__init__(f"{parameter} {cause} {fix}".rstrip())
        self.parameter, self.cause, self.fix = parameter, cause, fix


class CannotLoad(BadParameter):
    """It may load on another machine, or later."""


class TrialCrashed(Exception):
    """The training process died in the middle of a trial."""


class TrialFailed(Exception):
    """A trial cannot go on, for a reason that needs no traceback."""


class Diverged(TrialFailed):
    """The training loss is NaN or infinite."""


class CannotResume(Exception):
    """A run cannot continue, from its checkpoint or in its precision, and has to start over."""


class Damaged(HptuneError):
    """A stored folder is missing, or is not what was written."""


class UnusableModel(HptuneError):
    """A candidate does not load."""


class NotDownloaded(UnusableModel):
    """It may well load once the Hub answers."""


class CannotWrite(HptuneError):
    """The output is full or cannot be reached. No trial is to blame."""


class CannotRead(HptuneError):
    """The output cannot be reached, so its contents may well be intact."""


def raise_problems(problems: Iterable[Problem]) -> None:
    """Raises one InputError that lists the problems, if there are any."""
    if listed := list(problems):
        raise InputError.of(listed)


class ProblemList:
    """Gathers what is wrong with the input, so that all of it is reported at once."""

    def __init__(self) -> None:
        self._problems: list[Problem] = []

    def add(self, problems: Iterable[Problem]) -> None:
        self._problems += problems

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """An InputError ends the block, and is kept for later."""
        try:
            yield
        except InputError as error:
            self._problems += error.problems

    def error(self) -> InputError:
        return InputError.of(self._problems)

    def raise_if_any(self) -> None:
        raise_problems(self._problems)


def nearest(name: object, known: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in known}
    return next((by_lower[close] for close in difflib.get_close_matches(str(name).lower(), by_lower, n=1)), None)


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    options = list(dict.fromkeys(known))
    if close := nearest(name, options):
        return f"Did you mean {close}?"
    return f"Use one of: {', '.join(options)}." if options else "It takes none."


def missing_extra(need: str, extra: str) -> InputError:
    return InputError(f"{need} needs the `{extra}` extra.", f'In the hptune checkout, run: pip install ".[{extra}]"')


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def describe_exit(status: int) -> str:
    """How a process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    if -status == signal.SIGKILL:
        return "was killed by SIGKILL, most likely because the machine ran out of memory"
    return f"was killed by {next((number.name for number in signal.Signals if number == -status), f'signal {-status}')}"


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text
