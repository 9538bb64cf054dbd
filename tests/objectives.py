"""Studies of Optuna objectives: with a real training child, or with the objective called in the test's process."""

import sys
import textwrap
import threading
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path
from unittest import mock

import hptune
from hptune.api.trials import list_trials
from hptune.study.open import Target
from hptune.worker import child
from hptune.worker.child_process import Child
from tests import tiny


def study_file(code, direction="minimize", keys=None, **search):
    Path("train.py").write_text(textwrap.dedent(code))
    values = {"task": "optuna", "objective": "train.py:objective", "direction": direction, **(keys or {})}
    return tiny.save({**values, "search": search})


def trials(file):
    return list_trials(Target.of(file))


def run(file, **options):
    hptune.run(file, progress=False, **options)
    return trials(file)


def _serve(connection):
    server = None
    with connection:
        while True:
            try:
                request = connection.recv()
                try:
                    if server is None:
                        server, answer = child.Server(connection, request), None
                    else:
                        answer = server.answer(request)
                except (EOFError, BrokenPipeError):
                    return
                except Exception as error:
                    answer = child._failure(error)
                connection.send(answer)
            except (EOFError, OSError):
                return


def _launch(self):
    self.kill()
    connection, child_end = Pipe()
    self._thread = threading.Thread(target=_serve, args=[child_end], daemon=True)
    self._thread.start()
    self._live = mock.Mock(poll=lambda: None), connection
    self._answer(self._opening)


def _kill(self):
    if self._live:
        self._live[1].close()
        self._live, self.busy = None, False
        self._thread.join()


@contextmanager
def child_in_a_thread():
    """The same messages go through the same pipe, without the second that a new process spends on its imports."""
    with (
        mock.patch.multiple(Child, _launch=_launch, kill=_kill),
        mock.patch.object(child, "signal"),
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        yield
