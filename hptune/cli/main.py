"""The entry point. Nothing slow is imported before Ctrl-C is handled, so that an early one prints no traceback."""

import atexit
import gc
import os
import sys


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)


def _run() -> None:
    import signal

    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def unraisable(event: "sys.UnraisableHookArgs") -> None:
        # Inside a finalizer or an exit hook, Python would print the signal's exception and carry on.
        if received and isinstance(event.exc_value, KeyboardInterrupt | SystemExit):
            os._exit(128 + received[0])
        sys.__unraisablehook__(event)

    sys.unraisablehook = unraisable
    signal.signal(signal.SIGTERM, stop)
    # A shell starts a background job with SIGINT ignored, and it must stay ignored.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)
    # Most of a short command's time goes to imports, and much of that to garbage collections that free nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        from hptune.cli.commands import run_command_line

        run_command_line()
    except BaseException as error:
        # A library that is interrupted while it is imported may raise an error of its own instead.
        if received:
            sys.exit(128 + received[0])
        # typer and rich turn a closed pipe into status 1, which would say that the work failed.
        if isinstance(error, SystemExit) and isinstance(error.__context__, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise


def __getattr__(name: str) -> object:
    if name == "app":
        from hptune.cli.commands import app

        return app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
