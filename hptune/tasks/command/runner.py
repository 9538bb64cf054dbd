"""The command task: any program, started without a shell, which reports with one line on standard output."""

import ast
import errno
import json
import os
import re
import shutil
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any

from hptune.config.parameters import PARAMS_FILE, PARAMS_JSON
from hptune.config.sources import python_nodes, source_files
from hptune.config.space import Settings
from hptune.config.study import Study
from hptune.core.descendants import kill_marked
from hptune.core.errors import BadParameter, InputError, TrialFailed, describe_exit
from hptune.runners.hf_trainer.link import TrainerFolder, TrainerReport
from hptune.runners.own_code.run import OwnCodeTask, OwnCodeTrial, Report
from hptune.tasks.command.spec import TRIAL_FIELDS, CommandKilled, command_line, nested

_REPORT = re.compile(r"\s*hptune( saved)?:(.*)")
_POLL_SECONDS = 0.05
_SIGNALS = range(1, 32)

Reports = Generator[Report | TrainerReport, None, None]


class CommandTask(OwnCodeTask):
    source = "the command"
    epoch_name = "HPTUNE_TRIAL_EPOCH"
    runs_in_process = False

    def __init__(self, study: Study, data: None) -> None:
        super().__init__(study, data)
        assert study.spec.command
        self._words = study.spec.command
        in_words = any("{trial.epoch}" in word or self.epoch_name in word for word in self._words)
        scripts = () if in_words else source_files(study.document).values()
        self._names_epoch = in_words or any(_uses(script, self.epoch_name) for script in scripts)

    def reads_epoch(self, trial: OwnCodeTrial) -> bool:
        # Reading an environment variable leaves no trace, so the program's source has to tell.
        return self._names_epoch

    def problems(self) -> Iterator[BadParameter]:
        if "{" not in self._words[0] and not shutil.which(self._words[0]):
            raise self._cannot_start("it is not an executable file, here or on PATH")
        return super().problems()

    def _cannot_start(self, why: object) -> InputError:
        cause, place = f"cannot start {self._words[0]}: {why}.", self.study.document.place("command")
        return InputError(cause, "Name the program, as in [python, train.py].", place=place)

    def reports(self, settings: Settings, trial: OwnCodeTrial) -> Reports:
        # Not in the trial's directory, which is kept as its model.
        with tempfile.NamedTemporaryFile("w", suffix=".json", prefix="params-") as file:
            file.write(as_json := json.dumps(nested(settings)))
            file.flush()
            yield from self._run(settings, trial, {PARAMS_JSON: as_json, PARAMS_FILE: file.name})

    def _run(self, settings: Settings, trial: OwnCodeTrial, all_params: dict[str, str]) -> Reports:
        values = ("" if trial.number is None else trial.number, trial.seed, trial.epoch, trial.directory)
        fields = dict(zip(TRIAL_FIELDS, map(str, values), strict=True))
        environment = {f"HPTUNE_{name.upper().replace('.', '_')}": value for name, value in fields.items()}
        environment["HPTUNE_PARAMS"] = json.dumps(settings)
        words = command_line(self._words, settings, fields | all_params)
        try:
            program = Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=os.environ | environment, errors="replace")
        except OSError as error:
            raise self._cannot_start(error.strerror) from None
        assert program.stdin
        last_error: deque[str] = deque(maxlen=1)
        errors = threading.Thread(target=_forward_errors, args=(program.stderr, last_error), daemon=True)
        errors.start()
        drained = threading.Event()
        cleaner = threading.Thread(target=_kill_leftovers, args=(program, drained, trial.directory), daemon=True)
        cleaner.start()
        trainer = TrainerFolder(trial.directory)
        try:
            for line in _output(program, drained):
                if posted := trainer.posted():
                    yield posted
                    trainer.acknowledge()
                if not (report := _REPORT.match(line)):
                    sys.stdout.write(line)
                    continue
                yield Report(_parse_report(report[2].strip()), saved=bool(report[1]))
                if report[1]:
                    with suppress(BrokenPipeError):
                        os.write(program.stdin.fileno(), b"\n")
            if program.wait():
                errors.join(1)
                # A shell reports that signal N killed its program as the status 128 + N.
                status = 128 - program.returncode if program.returncode - 128 in _SIGNALS else program.returncode
                reason = ": ".join([f"the command {describe_exit(status)}", *last_error])
                if status < 0:
                    raise CommandKilled(reason)
                disk_error = next((code for code in (errno.ENOSPC, errno.EDQUOT) if os.strerror(code) in reason), None)
                raise OSError(disk_error, reason) if disk_error else TrialFailed(reason)
        finally:
            drained.set()
            program.kill()
            cleaner.join()
            program.stdin.close()


def _output(program: Popen[str], drained: threading.Event) -> Iterator[str]:
    """The program's lines until it has ended. While it is silent, an empty text comes every `_POLL_SECONDS`."""
    lines: SimpleQueue[str | None] = SimpleQueue()

    def read() -> None:
        assert program.stdout
        with program.stdout:
            for line in program.stdout:
                lines.put(line)
        drained.set()
        program.wait()
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except Empty:
            line = ""
        if line is None:
            return
        yield line


def _uses(script: Path, variable: str) -> bool:
    """Whether a script names an environment variable outside its comments."""
    if script.suffix == ".py":
        return any(isinstance(node, ast.Constant) and node.value == variable for node in python_nodes(script))
    return re.search(rf"(?m)^(?!\s*(#|//)).*{variable}", script.read_text(errors="replace")) is not None


def _kill_leftovers(program: Popen[str], drained: threading.Event, directory: Path) -> None:
    """Once the program has ended, ends what it started, which would otherwise hold its output open."""
    program.wait()
    # A `tee` that it left behind may still be passing on its last report.
    drained.wait(2)
    kill_marked("HPTUNE_TRIAL_DIRECTORY", str(directory))


def _forward_errors(stream: IO[str], last_error: deque[str]) -> None:
    with stream:
        for line in stream:
            sys.stderr.write(line)
            if line.strip():
                last_error.append(line.strip())


def _parse_report(text: str) -> Any:
    try:
        if text.startswith("{"):
            return json.loads(text)
        if "=" in text:
            return {name: float(value) for name, value in (pair.split("=") for pair in text.replace(",", " ").split())}
        return float(text)
    except ValueError:
        fix = "write a number, name=number pairs or a JSON object"
        raise TrialFailed(f"the command reported {text[:80]!r}; {fix}") from None
