"""A W&B sweep, as a study of the command task."""

import math
import re
from collections.abc import Mapping
from typing import Any

from hptune.config.parameters import PARAMS_FILE, PARAMS_JSON, PLACEHOLDER
from hptune.config.schema import DEFAULT_TRIALS
from hptune.core.errors import InputError
from hptune.scaffold.draft import Draft
from hptune.scaffold.sweep_parameters import convert, flatten
from hptune.scaffold.task_lookup import COMMAND_TASK

_CARRIED_KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap", "name")
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_PREFIXES = {
    "${args}": "--",
    "${args_no_boolean_flags}": "--",
    "${args_no_hyphens}": "",
    "${args_append_hydra}": "+",
    "${args_override_hydra}": "++",
}
_JSON_MACROS = {"${args_json}": f"{{{PARAMS_JSON}}}", "${args_json_file}": f"{{{PARAMS_FILE}}}"}


def is_sweep(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("parameters"), dict)


def carry_sweep(config: Mapping[str, Any], draft: Draft) -> None:
    """Everything but the command, which is written once it is known which parameters stay."""
    draft.values |= {"task": COMMAND_TASK, "params": {}}
    if title := str(config.get("name") or ""):
        draft.values["name"] = re.sub(r"[/\\\x00-\x1f]", "-", title)[:200]
        if draft.values["name"] != title:
            draft.not_carried.append(f"name: it is {draft.values['name']}, to suit a folder.")
    else:
        draft.name_after(str(config.get("program") or "sweep"))
    for name, written in flatten(config["parameters"]):
        notes: list[str] = []
        try:
            draft.values["params"][name] = convert(written, notes, as_json=_takes_json(config))
        except ValueError as error:
            notes = [f"{error}. It is left out"]
        draft.not_carried += [f"parameters.{name}: {note}." for note in notes]
    _metric(config.get("metric"), draft)
    draft.values["search"] = {**_budget(config, draft), "pruner": _pruner(config.get("early_terminate"), draft)}
    for key in (key for key in config if key not in _CARRIED_KEYS):
        hint = f" For hptune to log there, add `tracking: {{wandb: {{{key}: ...}}}}`."
        draft.not_carried.append(f"{key}: it is left out.{hint if key in ('project', 'entity') else ''}")


def _metric(written: Any, draft: Draft) -> None:
    metric = written if isinstance(written, dict) else {}
    name, goal = str(metric.get("name", "score")), str(metric.get("goal", "minimize")).lower()
    draft.values |= {"metric": name, "direction": goal}
    draft.not_carried += [f"metric.{key}: it is left out." for key in metric if key not in ("name", "goal")]
    if "name" not in metric:
        draft.not_carried.append("metric: the sweep names none, so `score` is minimized. Check that.")
    draft.not_carried.append(
        "wandb.log and wandb.config: hptune reads and fills neither. The program must take its settings from its "
        f'arguments, and report each epoch with print("hptune:", json.dumps({{"{name}": value}}), flush=True).'
    )


def _budget(config: Mapping[str, Any], draft: Draft) -> dict[str, Any]:
    sampler = str(config.get("method"))
    if sampler not in ("grid", "random"):
        why = "bayes, a Gaussian process there" if sampler == "bayes" else "missing or unknown"
        draft.not_carried.append(f"method: it is {why}. The sampler is tpe; `sampler: gp` is a Gaussian process.")
        sampler = "tpe"
    if config.get("run_cap"):
        return {"trials": config["run_cap"], "sampler": sampler}
    if sampler == "grid":
        return {"trials": math.prod(map(_grid_points, draft.values["params"].values())), "sampler": sampler}
    draft.not_carried.append(f"run_cap: without one a sweep never ends. This study has {DEFAULT_TRIALS} trials.")
    return {"trials": DEFAULT_TRIALS, "sampler": sampler}


def _grid_points(written: Any) -> int:
    if not isinstance(written, dict) or "value" in written:
        return 1
    if "choices" in written:
        return max(1, len(written["choices"]))
    return max(1, round((written["high"] - written["low"]) / (written.get("step") or 1)) + 1)


def _pruner(written: Any, draft: Draft) -> Any:
    if written is None:
        return "none"
    if not isinstance(written, dict) or written.get("type") != "hyperband":
        written = {}
    numbers = {key: written[key] for key in ("min_iter", "max_iter", "eta", "s") if key in written}
    if not numbers or not all(type(number) in (int, float) and number >= 1 for number in numbers.values()):
        draft.not_carried.append("early_terminate: it is not hyperband with min_iter or max_iter. Nothing is pruned.")
        return "none"
    eta, max_iter = max(2, round(numbers.get("eta", 3))), numbers.get("max_iter")
    min_iter = numbers.get("min_iter") or max(1, (max_iter or 1) / eta ** min(numbers.get("s", 1), 64))
    note = "early_terminate: Optuna's Hyperband spreads trials over brackets, so some get their first check later."
    if unknown := [str(key) for key in written if key not in ("type", *numbers)]:
        note += f" It has no {' or '.join(unknown)}."
    if eta != numbers.get("eta", 3):
        note += f" eta is rounded to {eta}."
    draft.not_carried.append(note)
    # W&B counts reports. The program's own `epochs` need not be their number, so the first trial's length is used.
    limits = {"min_resource": int(min_iter), "max_resource": int(max_iter) if max_iter else "auto"}
    return {"name": "hyperband", **limits, "reduction_factor": eta}


def _command_words(config: Mapping[str, Any]) -> list[str]:
    written = config.get("command") or _DEFAULT_COMMAND
    return [str(word) for word in written] if isinstance(written, list) else str(written).split()


def _takes_json(config: Mapping[str, Any]) -> bool:
    return any(macro in word for word in _command_words(config) for macro in _JSON_MACROS)


def carry_command(config: Mapping[str, Any], draft: Draft, origin: str) -> None:
    written = _command_words(config)
    if "program" not in config and any("${program}" in word for word in written):
        raise InputError("the sweep names no program.", "Add `program: train.py`.", place=origin)
    words: list[str] = []
    for word in written:
        if word in _PREFIXES:
            words += _arguments(word, draft)
        elif word.startswith("${args") and word not in _JSON_MACROS:
            # A flag would be left without its value.
            flag = words.pop() if words and re.fullmatch(r"--?[\w-]+", words[-1]) else None
            left_out = f"{flag} {word}" if flag else word
            draft.not_carried.append(f"command: {left_out} is left out. HPTUNE_PARAMS holds the settings as JSON.")
        elif word != "${env}":
            word = word.replace("${interpreter}", "python").replace("${program}", str(config.get("program")))
            for macro, placeholder in _JSON_MACROS.items():
                word = word.replace(macro, placeholder)
            words.append(re.sub(r"\$\{envvar:(\w+)\}", r"${\1:-}", word))
    unplaced = [name for name in draft.values["params"] if not any(f"{{{name}}}" in word for word in words)]
    if unplaced and not _takes_json(config):
        draft.not_carried.append(f"command: hptune adds {', '.join(unplaced)} at its end, as --name=value.")
    draft.values["command"] = words


def _arguments(macro: str, draft: Draft) -> list[str]:
    params, words = draft.values["params"], []
    for name, written in list(params.items()):
        if macro == "${args_no_boolean_flags}" and written in ("True", "False"):
            if params.pop(name) == "True":
                words.append(f"--{name}")
            continue
        choices = written.get("choices", ()) if isinstance(written, dict) else ()
        if macro == "${args_no_boolean_flags}" and ("True" in choices or "False" in choices):
            draft.not_carried.append(f"parameters.{name}: it is passed as --{name}=True or False, not as a bare flag.")
        if PLACEHOLDER.fullmatch(f"{{{name}}}"):
            words.append(f"{_PREFIXES[macro]}{name}={{{name}}}")
    return words
