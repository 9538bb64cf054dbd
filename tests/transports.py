"""Ways to run a training child that are cheaper than a new process."""

import functools
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

from hptune.worker import child
from hptune.worker.transport import ENVIRONMENT, ProcessTransport


class _Killed(BaseException):
    pass


class _ChildEnd:
    """Once the supervisor's end is closed, it ends the thread as abruptly as a signal would end a process."""

    def __init__(self, connection):
        self.send = functools.partial(self._call, connection.send)
        self.recv = functools.partial(self._call, connection.recv)

    def _call(self, method, *arguments):
        try:
            return method(*arguments)
        except (EOFError, OSError):
            raise _Killed from None


class ThreadTransport:
    """The same messages go through the same pipe, to a thread. It cannot be suspended, and must not hang."""

    def __init__(self, log):
        self.connection, child_end = multiprocessing.Pipe()

        def serve():
            with child_end, suppress(_Killed):
                child.serve(_ChildEnd(child_end), on_open=lambda server: None, after_request=lambda: None)

        self._thread = threading.Thread(target=serve, daemon=True)
        self._thread.start()

    def exit_status(self, wait_seconds=0):
        self._thread.join(wait_seconds)
        return None if self._thread.is_alive() else 0

    def suspend(self):
        pass

    def kill(self):
        self.connection.close()
        self._thread.join()


def forked_transport(log):
    """A child forked from a process that has imported the libraries, which saves about ten seconds."""
    return ProcessTransport(log, popen=_Forked)


@functools.cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.warm_child_imports"])
    # The libraries read these variables as they are imported.
    with mock.patch.dict(os.environ, ENVIRONMENT, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return context


def _serve(stdin, log, channel, environment):
    os.setsid()
    for source, target in ((stdin, 0), (log, 1), (log, 2)):
        os.dup2(source.fileno(), target)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = [str(channel.fileno())]
    child.main()


class _Forked:
    """As much of `subprocess.Popen` as `ProcessTransport` uses."""

    def __init__(self, _command, stdout, pass_fds, env, **_):
        stdin, self._stdin = multiprocessing.Pipe(duplex=False)
        with stdin, Connection(os.dup(stdout.fileno())) as log, Connection(os.dup(*pass_fds)) as channel:
            self._process = _fork_server().Process(target=_serve, args=(stdin, log, channel, env))
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self):
        self._stdin.close()
        self._process.join()
