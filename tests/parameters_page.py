"""Prints docs/reference/parameters.md from the tasks' declarations."""

import json
import math
from dataclasses import replace

from hptune.tasks.registry import TASKS
from hptune.training.parameters import LOOP_PARAMETERS, TRANSFORMER_PARAMETERS

INTRODUCTION = """\
# Parameters

This page lists what you can fix or search under `params`. This study searches the learning rate and freezes two layers:

```yaml
task: classification
data: labelled.csv
params:
  model: distilbert/distilbert-base-uncased
  lr: {low: 1e-5, high: 3e-4, log: true}
  freeze: 2
```

[The study file](study-file.md#parameters) explains ranges, choices and conditions. A dotted name such as
`optimizer.momentum` or `loss.scale` passes an argument to that component. An alias can be written in place of a name.
This page is [generated from the code](../internals/contributing.md#generated-files).
"""
SHARED = {"Training loop": LOOP_PARAMETERS, "Transformers": TRANSFORMER_PARAMETERS}
TYPES = {int: "integer", float: "number", str: "text", bool: "true or false", list: "list"}


def code(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def kind(parameter):
    words = [TYPES[parameter.kind]]
    if parameter.low > -math.inf:
        words.append(f"{'above' if parameter.above else 'from'} {parameter.low:g}")
    if parameter.high < math.inf:
        words.append(f"to {parameter.high:g}")
    return " ".join(words)


def table(parameters):
    lines = ["| Name | Type | Default | Aliases | Meaning |", "|---|---|---|---|---|"]
    for name, parameter in parameters.items():
        default = parameter.implied if parameter.default is None else parameter.default
        aliases = [*map(code, parameter.aliases)]
        aliases += [f"{code(alias)} for {code(argument)}" for alias, argument in parameter.argument_aliases.items()]
        cells = [code(name), kind(parameter), "" if default is None else code(default), ", ".join(aliases)]
        lines.append(f"| {' | '.join([*cells, parameter.help])} |")
    return "\n".join(lines) + "\n"


def task_section(task):
    shared = {name: parameter for group in SHARED.values() for name, parameter in group.items()}
    specific, other_defaults = {}, []
    for name, parameter in task.parameters.items():
        if name not in shared or replace(parameter, default=shared[name].default) != shared[name]:
            specific[name] = parameter
        elif parameter != shared[name]:
            other_defaults.append(f" The default {code(name)} is {code(parameter.default)}.")
    groups = [title for title, group in SHARED.items() if group.keys() <= task.parameters.keys()]
    links = " and ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in groups)
    takes = f"It also takes the parameters under {links}." if groups else "It also takes any name of your own."
    return f"## The {task.name} task\n\n{takes}{''.join(other_defaults)}\n\n{table(specific)}"


def page():
    sections = [f"## {title}\n\n{table(group)}" for title, group in SHARED.items()]
    return "\n".join([INTRODUCTION, *sections, *map(task_section, TASKS.values())])


if __name__ == "__main__":
    print(page(), end="")
