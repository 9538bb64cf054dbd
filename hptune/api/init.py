"""Writes a first study file. It is checked as `run` would check it, and written only if it passes."""

import os
import shlex
from pathlib import Path
from typing import Any

from hptune.config import yaml_text
from hptune.config.document import Document
from hptune.config.paths import DATA_FILES, local_path
from hptune.core.errors import InputError, Problem
from hptune.core.metrics import as_list
from hptune.scaffold import reranker
from hptune.scaffold.debeir import DEBEIR_KEYS, carry_debeir
from hptune.scaffold.draft import Draft
from hptune.scaffold.from_data import add_data
from hptune.scaffold.objectives import OBJECTIVE_TASK, import_problems, is_objective, read_script, require_callable
from hptune.scaffold.optuna_search import carry_search
from hptune.scaffold.python_script import Script
from hptune.scaffold.spaces import add_search, drop_invalid_params
from hptune.scaffold.sweeps import carry_command, carry_sweep, is_sweep
from hptune.scaffold.task_lookup import COMMAND_TASK, RERANKER, RETRIEVERS
from hptune.storage.staging import staged
from hptune.study.model_checks import model_notices
from hptune.study.open import open_study


def init(
    location: str | None,
    task: str | None,
    config: Path | None,
    to: Path,
    given: dict[str, Any],
    model: str | None = None,
) -> Draft:
    """`given` holds the keys of `data` that flags have set."""
    if to.exists() or to.is_symlink():
        raise InputError(f"{to} exists, and init overwrites nothing.", "Name another file with --to.")
    draft, search = Draft(), _read_search(config) if config else {}
    script = read_script(location) if location and task in (None, OBJECTIVE_TASK) else None
    if location and script and (task or is_objective(script, location.rpartition(":")[2])):
        if config or given or model:
            raise InputError(f"{location} is an Optuna objective, which has its own data and model.", "Give only --to.")
        _from_objective(script, location, to, draft)
    elif task == OBJECTIVE_TASK:
        cause = f"--task {task} needs a function in a file that exists."
        raise InputError(cause, "Name it as in `hptune init train.py:objective`.")
    elif config and is_sweep(search):
        if task not in (None, COMMAND_TASK):
            raise InputError(f"{config} is a W&B sweep, which runs its own program.", "Remove --task.")
        if model:
            raise InputError(f"{config} is a W&B sweep, whose program picks its own model.", "Remove --model.")
        _from_sweep(search, config, to, draft)
        if location or given:
            draft.not_carried.append("DATA: the sweep's program reads its own.")
    elif location is None or task == COMMAND_TASK:
        cause = "init needs DATA and a training task, unless --from names a W&B sweep."
        raise InputError(cause, "Try `hptune init FILE`.")
    else:
        # DeBEIR trains sentence-transformers models.
        data = add_data(location, task or (RETRIEVERS[0] if search else None), given, draft)
        if search:
            carry_debeir(search, draft)
        if task == RERANKER:
            model = model or reranker.base_model(data)
            reranker.choose_metric(data, draft)
        add_search(data, draft, model)
        _relocate_paths(draft.values, to.parent)
    draft.comments["params",] = "a plain value is fixed; low/high or choices is searched"
    draft.comments["search", "trials"] = "raise it and run again to search on"
    name = shlex.quote(str(to))
    draft.said += _write(
        draft.text(f"`hptune check {name}` shows how this is read, and `hptune run {name}` searches."), to
    )
    return draft


def _read_search(config: Path) -> dict[str, Any]:
    origin = str(config)
    values, _ = yaml_text.parse(yaml_text.read_file(config, "a search to bring over"), origin)
    if not isinstance(values, dict) or not values:
        raise InputError("this is neither a W&B sweep nor DeBEIR's hyperparameters.", "Check the path.", place=origin)
    if not is_sweep(values) and values.keys() & {"program", "method", "parameters"}:
        raise InputError("the sweep has no `parameters`.", "Add them.", place=origin)
    if not is_sweep(values) and not values.keys() & DEBEIR_KEYS:
        cause = "it has neither a W&B sweep's `parameters` at its top, nor any of DeBEIR's keys, such as `lr`."
        raise InputError(cause, place=origin)
    return {str(key): value for key, value in values.items()}


def _from_objective(script: Script, reference: str, to: Path, draft: Draft) -> None:
    name = reference.rpartition(":")[2]
    require_callable(script, name)
    draft.values |= {"task": OBJECTIVE_TASK, "objective": reference}
    if (folder := os.path.relpath(Path.cwd(), to.parent)) != ".":
        draft.values["folder"] = folder
        draft.comments["folder",] = "where the objective runs"
    carry_search(script, name, draft)
    search, direction = draft.values["search"], draft.values["direction"]
    draft.said.append(f"Task:    {OBJECTIVE_TASK}, with the search space that {reference} suggests")
    if direction:
        draft.said.append(f"Goal:    {' and '.join(as_list(direction))} what it returns")
    draft.said.append(f"Search:  {yaml_text.inline(search)[1:-1]}")
    to_do = list(import_problems(script, name))
    if direction is None:
        draft.comments["direction",] = "set it: minimize, maximize, or a list of them"
        to_do.append(f"Set `direction` in {to}.")
    if to_do:
        draft.said += ["", "To do before it can run:", *(f"  {sentence}" for sentence in to_do)]


def _from_sweep(search: dict[str, Any], config: Path, to: Path, draft: Draft) -> None:
    carry_sweep(search, draft)
    drop_invalid_params(draft, {"task": COMMAND_TASK, "command": ["program"], "direction": "minimize"}, None)
    carry_command(search, draft, str(config))
    beside = "program" in search and (config.parent / str(search["program"])).exists()
    if (folder := os.path.relpath(config.parent if beside else Path.cwd(), to.parent)) != ".":
        draft.values["folder"] = folder
        draft.comments["folder",] = "where the program runs"
    draft.said.append(f"Task:    {COMMAND_TASK}, from the sweep in {config}")


def _relocate_paths(values: dict[str, Any], folder: Path) -> None:
    """Paths were typed relative to the current folder, but a study file's are relative to its folder."""

    def moved(location: str) -> str:
        if ".py:" not in location and not local_path(location, Path.cwd()):
            return location
        return location if location.startswith(("/", "~")) else os.path.relpath(location, folder.resolve())

    keys = values["data"]
    keys |= {key: moved(keys[key]) for key in DATA_FILES if isinstance(keys.get(key), str)}
    if "output" in values:
        values["output"] = moved(values["output"])
    models = values["params"]["model"]
    choices = models["choices"] if isinstance(models, dict) else [models]
    choices[:] = [os.path.join(".", moved(name)) if Path(name).is_dir() else name for name in choices]  # noqa: PTH118
    values["params"]["model"] = models if isinstance(models, dict) else choices[0]


def _write(text: str, to: Path) -> list[str]:
    """Returns notes on how the model suits the data."""
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        try:
            document = Document.parse(text, to.resolve(), "the study")
            document.move_to_its_folder()
            # There is no file yet whose lines a message could point to.
            document.origin, document.places = "", {}
            if document.values.get("direction", "") is None:
                # It is left for the user to fill in, and the rest is checked with any.
                document.values["direction"] = ["minimize"] * len(as_list(document.values.get("metric")))
            notes = [f"Note: {notice}" for notice in model_notices(*open_study(document))]
        except InputError as error:
            heading = Problem("", "Nothing was written, because the study would be refused:")
            raise InputError.of([heading, *error.problems]) from None
        with staged(to) as file:
            file.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"cannot write it: {error.strerror}.", "Name another file with --to.", place=str(to)) from None
    return notes
