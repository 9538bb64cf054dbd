"""Validates a study file and its data without training."""

from typing import TYPE_CHECKING, Any

from hptune.api.target import Target
from hptune.config.identity import code_files
from hptune.config.study import Study
from hptune.runner.messages import Inspect, Open
from hptune.runner.process import Child

if TYPE_CHECKING:
    from hptune.data.dataset import Dataset


def check(target: Target) -> dict[str, Any]:
    study, data = target.prepare()
    if data is None or _needs_libraries(study):
        with Child(Open(study, data)) as child:
            child.ask(Inspect())
    return {
        "name": target.name,
        "task": study.task.name,
        **_described(data),
        **study.goals.written(),
        "space": [
            {
                "name": branch.name,
                "values": study.secrets.hide(str(branch.domain)),
                "searched": branch.searched,
                "when": branch.condition or None,
            }
            for branch in study.space.branches
        ],
    }


def _described(data: "Dataset | None") -> dict[str, Any]:
    if data is None:
        return {"shape": None, "columns": {}, "splits": {}, "classes": (), "corpus": None, "notices": []}
    return {
        "shape": data.shapes["train"].name,
        "columns": data.columns,
        "splits": {
            name: {**data.summary[name], "head": rows.select(data.shapes[name].roles).slice(0, 3).to_pylist()}
            for name, rows in data.splits.items()
        },
        "classes": data.classes,
        "corpus": data.summary.get("corpus"),
        "notices": data.notices,
    }


def _needs_libraries(study: Study) -> bool:
    """Whether the study says something that only torch or the model can judge. Loading them takes ten seconds."""
    spec = study.spec
    loaders = spec.data.model_dump().values() if spec.data else ()
    if (
        spec.device not in ("auto", "cpu")
        or spec.precision == "fp16"
        or any(each not in loaders for each in code_files(study))
    ):
        return True
    return any(study.task.needs_libraries(branch) for branch in study.space.branches)
