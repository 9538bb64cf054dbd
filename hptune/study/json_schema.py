"""A JSON Schema of the study file, for editors. It knows keys and types; `hptune check` knows the rest."""

from typing import Any

from hptune.config.parameters import Parameter
from hptune.config.schema import PRUNER_NAMES, SAMPLER_NAMES, StudySpec
from hptune.tasks.base import TaskSpec
from hptune.tasks.registry import TASKS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_VARIABLE: Schema = {**_TEXT, "pattern": r"\$\{"}
# An editor's YAML 1.1 parser takes 1e-5 for text.
_NUMBER: Schema = {"anyOf": [{"type": "number"}, {**_TEXT, "pattern": r"^[-+]?[\d.]+([eE][-+]?\d+)?$|\$\{"}]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _offering(*names: str) -> Schema:
    return {**_TEXT, "examples": list(names)}


def _closed(required: list[str], **properties: Schema) -> Schema:
    properties["when"] = {"type": "object"}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _values(value: Schema, ranged: bool) -> Schema:
    """A parameter: fixed, searched, or a list of entries with conditions."""
    choices = _closed(["choices"], choices={"type": "array", "items": value}, default=value)
    entries = [choices, _closed(["value"], value=value)]
    if ranged:
        bounds = dict.fromkeys(("low", "high", "step", "default"), _ref("number"))
        entries.append(_closed([], **bounds, log={"type": "boolean"}, type={"enum": ["int", "float"]}))
    plain = {"allOf": [value, {"not": {"type": "object"}}]}
    return {"anyOf": [plain, *entries, {"type": "array", "items": {"anyOf": entries}}]}


def _parameter(parameter: Parameter) -> Schema:
    if parameter.examples:
        return _values(_offering(*parameter.examples), ranged=False)
    return _ref("number values" if parameter.kind in (int, float) and not parameter.read else "any values")


def _params(task: TaskSpec) -> Schema:
    declared = task.parameters.items()
    names = {name: {**_parameter(parameter), "description": parameter.help} for name, parameter in declared}
    for alias, name in task.aliases.items():
        names[alias] = {**names.get(name, _ref("any values")), "description": f"Another name for {name}."}
    dotted = {rf"^({'|'.join(task.components)})\.": _ref("any values")}
    return {"properties": names, "patternProperties": dotted, "additionalProperties": False}


def _lenient(schema: Any) -> Any:
    """Any number or switch may come from the environment, and any section may be left empty."""
    if isinstance(schema, list):
        return list(map(_lenient, schema))
    if not isinstance(schema, dict):
        return schema
    result = {key: _lenient(value) for key, value in schema.items() if key != "title"}
    if result.get("type") == "number":
        return {"anyOf": [result, _ref("number")]}
    if result.get("type") in ("integer", "boolean") or "enum" in result:
        return {"anyOf": [result, _VARIABLE]}
    return result | {"type": ["object", "null"]} if result.get("type") == "object" else result


def study_schema() -> Schema:
    schema = _lenient(StudySpec.model_json_schema())
    definitions, top = schema["$defs"], schema["properties"]
    search = definitions["SearchSpec"]["properties"]
    for section, key in (
        (top, "metric"),
        (top, "direction"),
        (search, "try_first"),
        (search, "warm_start"),
        (search, "models"),
    ):
        section[key] = {"anyOf": [section[key]["items"], section[key]]}
    for key in ("data", "command"):
        top[key] = {"anyOf": [_TEXT, top[key] if key == "data" else {"type": "array"}]}
    definitions["DataSpec"]["properties"]["where"] = {"type": "object"}
    for key in ("timeout", "trial_timeout", "lease"):
        search[key] = {"type": ["string", "number", "null"], "examples": ["90s", "20m", "2h"]}
    for key, names in (("sampler", SAMPLER_NAMES), ("pruner", PRUNER_NAMES)):
        name = {"anyOf": [{"enum": list(names)}, _VARIABLE]}
        search[key] = {"anyOf": [name, {"type": "object", "properties": {"name": name}, "required": ["name"]}]}
    for tracker in definitions["TrackingSpec"]["properties"].values():
        tracker["anyOf"].append({"type": "boolean"})
    bound = definitions["Bound"]["properties"]
    bound |= {"low": bound["min"], "high": bound["max"]}
    top |= {"task": _offering(*TASKS), "folder": _TEXT, "name": {"type": ["string", "number"]}}
    top["params"] = {"type": ["object", "null"], "additionalProperties": _ref("any values")}
    del definitions["Method"]
    definitions |= {
        "number": _NUMBER,
        "number values": _values({"anyOf": [_ref("number"), {"type": "null"}]}, ranged=True),
        "any values": _values({}, ranged=True),
    }
    by_task = [
        {"if": {"properties": {"task": {"const": name}}}, "then": {"properties": {"params": _params(task)}}}
        for name, task in TASKS.items()
        if task.uses_training_loop
    ]
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "hptune study file"}
    return {**head, **schema, "type": "object", "required": ["task"], "allOf": by_task}
