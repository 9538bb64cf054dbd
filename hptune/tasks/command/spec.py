"""The command task, which runs any program with a trial's values in its command line."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hptune.config.parameters import PARAMS_FILE, PARAMS_JSON, PLACEHOLDER
from hptune.config.study import Study
from hptune.core.errors import HptuneError, Problem, TrialCrashed, suggestion
from hptune.tasks.base import TaskSpec
from hptune.training.parameters import LOOP_PARAMETERS

TRIAL_FIELDS = ("trial.number", "trial.seed", "trial.epoch", "trial.directory")


class CommandKilled(HptuneError, TrialCrashed):
    """A signal ended the program. As an HptuneError, it reaches the supervisor whole, which resumes the trial."""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def command_line(words: Sequence[str], settings: Mapping[str, Any], trial: Mapping[str, Any]) -> list[str]:
    """Fills in the placeholders, and adds each other parameter as `--name=value`, so that none goes unused."""
    values = {**settings, **trial}
    filled = [PLACEHOLDER.sub(lambda match: _text(values.get(match[1], match[0])), word) for word in words]
    placed = {name for word in words for name in PLACEHOLDER.findall(word)}
    if placed & {PARAMS_JSON, PARAMS_FILE}:
        return filled
    return [*filled, *(f"--{name}={_text(value)}" for name, value in settings.items() if name not in placed)]


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`net.size` becomes `size` inside `net`, unless `net` has a value of its own."""
    result: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        group, dot, rest = name.partition(".")
        if dot and group not in settings:
            groups.setdefault(group, {})[rest] = value
        else:
            result[name] = value
    return result | {group: nested(members) for group, members in groups.items()}


class Command(TaskSpec):
    def study_problems(self, study: Study) -> Iterator[Problem]:
        parameters = list(dict.fromkeys(branch.name for branch in study.space.branches))
        place, valid = study.document.place("command"), [*parameters, *TRIAL_FIELDS, PARAMS_JSON, PARAMS_FILE]
        for word in study.spec.command or ():
            for name in PLACEHOLDER.findall(word):
                found = f"command has the placeholder {{{name}}}"
                # Braces inside a longer text may be the program's own, as in `python -c`.
                if name not in valid and not re.search(r"\s", word):
                    yield Problem(place, f"{found}, which is no parameter.", suggestion(name, valid))
                elif name in parameters and not all(name in case for case in study.space.cases(name)):
                    fix = f"Remove it: the trials that have one then get --{name}=VALUE."
                    yield Problem(place, f"{found}, but some trials have no {name}.", fix)


_EPOCHS = replace(
    LOOP_PARAMETERS["epochs"], default=None, low=1, aliases=(), help="How many epochs your code trains for."
)

COMMAND = Command(
    name="command",
    implementation="hptune.tasks.command.runner:CommandTask",
    input="command",
    parameters={"epochs": _EPOCHS},
    has_init=True,
)
