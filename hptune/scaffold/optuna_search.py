"""Carries the settings of a script's own Optuna search into a study file, as far as its source shows them."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optuna

from hptune.config.schema import DEFAULT_TRIALS
from hptune.core.metrics import as_list
from hptune.scaffold.draft import Draft
from hptune.scaffold.python_script import Script, Unreadable, last_name, source
from hptune.search.methods import PRUNERS, SAMPLERS

Arguments = dict[str, ast.expr]

_OPTUNA_DEFAULTS: dict[str, dict[str, Any]] = {"tpe": {"n_startup_trials": 10}, "halving": {"min_resource": "auto"}}
"""Where hptune's own defaults differ."""
_UNPACKED = "**"


def carry_search(script: Script, name: str, draft: Draft) -> None:
    """Leaves `direction` as None if it cannot be read: a guess could make the worst trial win."""
    draft.name_after(script.shown_as)
    _Carrier(script, name, draft).carry()


class _Carrier:
    def __init__(self, script: Script, name: str, draft: Draft) -> None:
        self._script, self._name, self._draft, self._note = script, name, draft, draft.not_carried.append
        self._search: dict[str, Any] = {}
        draft.values |= {"direction": None, "search": self._search}

    def carry(self) -> None:
        searches = self._script.calls("optimize")
        ours = [call for call in searches if self._runs_objective(call)]
        studies = self._script.calls("create_study")
        self._carry_budget(ours)
        if len(studies) > 1:
            receivers = {self._script.resolved(getattr(call.func, "value", call.func)) for call in ours}
            studies = [study for study in studies if receivers == {study}]
        if len(studies) != 1 or (searches and not ours):
            cause = f"{self._script.shown_as} does not show one create_study call for {self._name}"
            self._note(f"direction, sampler and pruner: {cause}.")
            return
        self._carry_study(_arguments(studies[0], optuna.create_study))
        self._carry_calls_on(studies[0])

    def _runs_objective(self, call: ast.Call) -> bool:
        """Also through a lambda or a partial that only passes arguments on."""
        if not (given := _arguments(call, optuna.Study.optimize).get("func")):
            return False
        function = self._script.resolved(given)
        if self._name in (last_name(given), last_name(function)):
            return True
        match function:
            case ast.Lambda(body=ast.Call(func=inner)) | ast.Call(args=[inner, *_]) if last_name(inner) == self._name:
                if isinstance(function, ast.Call) and last_name(function.func) != "partial":
                    return False
                self._note(f"{source(function)}: hptune calls {self._name}(trial), with no other argument.")
                return True
        return False

    def _read(self, key: str, node: ast.expr | None, instead: str) -> Any:
        """The value, or None with a note if only running the script would tell it."""
        try:
            return self._script.value(node) if node else None
        except Unreadable:
            assert node
            self._note(f"{key}: {source(node)} at {self._script.place(node)} is known only as it runs. {instead}")
            return None

    def _carry_budget(self, calls: list[ast.Call]) -> None:
        if len(calls) > 1:
            self._note(f"optimize is called {len(calls)} times, and only the first call's budget is carried over.")
        given = _arguments(calls[0], optuna.Study.optimize) if calls else {}
        for theirs, ours in (("n_trials", "trials"), ("timeout", "timeout")):
            value = self._read(theirs, given.get(theirs), f"Set search.{ours}.")
            if isinstance(value, int | float) and value > 0:
                self._search[ours] = value
        if not self._search:
            self._search["trials"] = DEFAULT_TRIALS
            self._note(f"No budget could be read, so search.trials is {DEFAULT_TRIALS}.")
        if _UNPACKED in given:
            self._note(f"optimize's arguments in {source(given[_UNPACKED])} are left out.")
        if "n_jobs" in given and source(given["n_jobs"]) != "`1`":
            self._note("n_jobs: use `hptune run --workers N`, which runs each trial in a process of its own.")
        if "callbacks" in given:
            self._note("callbacks are not called. For W&B or TensorBoard, use the `tracking` section.")

    def _carry_study(self, given: Arguments) -> None:
        if _UNPACKED in given:
            self._note(f"create_study's arguments in {source(given[_UNPACKED])} are left out.")
        written = next((given[key] for key in ("directions", "direction") if not self._is_none(given.get(key))), None)
        direction = self._read("direction", written, "Set it.")
        # Where an argument is not written out, it may be among those that are unpacked.
        if written is None and _UNPACKED not in given:
            direction = "minimize"
            self._draft.comments["direction",] = "Optuna's default"
        if direction and all(word in ("minimize", "maximize") for word in as_list(direction)):
            self._draft.values["direction"] = direction
        self._carry_method("sampler", given.get("sampler"), SAMPLERS, default="tpe", instead="tpe")
        # Optuna prunes no study with several objectives.
        if len(as_list(direction)) == 1:
            self._carry_method("pruner", given.get("pruner"), PRUNERS, default="median", instead="none")
        if not self._is_none(given.get("storage")):
            self._note("storage: hptune starts a study of its own, without the trials that are stored there.")

    def _is_none(self, node: ast.expr | None) -> bool:
        return node is None or source(self._script.resolved(node)) == "`None`"

    def _carry_method(
        self, key: str, node: ast.expr | None, classes: Mapping[str, Callable[..., Any]], default: str, instead: str
    ) -> None:
        name, arguments = default, {}
        if node is None or self._is_none(node):
            self._draft.comments["search", key] = "Optuna's default"
        else:
            call = self._script.resolved(node)
            class_name = last_name(call.func) if isinstance(call, ast.Call) else None
            name = next((known for known, kind in classes.items() if kind.__name__ == class_name), "")
            if not (name and isinstance(call, ast.Call)):
                why = "is not one that hptune has" if class_name else "is known only as the script runs"
                self._note(f"{key}: {source(call)} {why}, so the study uses `{instead}`.")
                self._search[key] = instead
                return
            arguments = self._method_arguments(key, call, classes[name])
        arguments = _OPTUNA_DEFAULTS.get(name, {}) | arguments
        self._search[key] = {"name": name, **arguments} if arguments else name

    def _method_arguments(self, key: str, call: ast.Call, kind: Callable[..., Any]) -> dict[str, Any]:
        arguments = {}
        for name, node in _arguments(call, kind).items():
            if name == "constraints_func":
                # Each worker takes it from the script.
                continue
            if name not in inspect.signature(kind).parameters:
                self._note(f"{key}: the argument {source(node)} is left out.")
            elif (value := self._read(f"{key}.{name}", node, "It is left out.")) is not None:
                arguments[name] = value
        return arguments

    def _carry_calls_on(self, study: ast.Call) -> None:
        def on_study(calls: Iterable[ast.Call]) -> list[ast.Call]:
            only_study = len(self._script.calls("create_study")) == 1
            return [c for c in calls if only_study or self._script.resolved(getattr(c.func, "value", c.func)) is study]

        for call in on_study(self._script.calls("enqueue_trial")):
            params = _arguments(call, optuna.Study.enqueue_trial).get("params")
            if isinstance(given := self._read("enqueue_trial", params, "Add it to search.try_first."), dict):
                self._search.setdefault("try_first", []).append(given)
        for call in on_study(self._script.calls("set_metric_names")):
            names = _arguments(call, optuna.Study.set_metric_names).get("metric_names")
            if metrics := self._read("set_metric_names", names, "List them under `metric`."):
                self._draft.values["metric"] = metrics
        if on_study(self._script.calls("add_trial") + self._script.calls("add_trials")):
            self._note("add_trial: list those settings in search.try_first, to have them run.")


def _arguments(call: ast.Call, function: Callable[..., Any]) -> Arguments:
    """A call's arguments by name. One that is unpacked with * or **, or has no name, is under `_UNPACKED`."""
    parameters = [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    given: Arguments = {}
    for index, node in enumerate(call.args):
        if isinstance(node, ast.Starred) or index >= len(names):
            given[_UNPACKED] = node
            break
        given[names[index]] = node
    return given | {keyword.arg or _UNPACKED: keyword.value for keyword in call.keywords}
