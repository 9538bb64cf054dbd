"""Creates a study in its storage, or joins the stored one if the study file still describes it."""

import json
from collections.abc import Callable
from typing import Any

from hptune.config.errors import InputError
from hptune.config.identity import code_digests, differences, identity
from hptune.config.study import Study
from hptune.data.dataset import Dataset
from hptune.runner.messages import Inspect
from hptune.runner.process import Child
from hptune.search import catalog
from hptune.search.database import Database
from hptune.search.records import StudyRecord
from hptune.tracking.observer import Observer


def identify(study: Study, data: Dataset) -> dict[str, Any]:
    return identity(
        study, {name: f"{split['rows']} rows with digest {split['digest']}" for name, split in data.summary.items()}
    )


def refuse_changes(stored: StudyRecord, current: dict[str, Any], study: Study) -> None:
    if changes := list(differences(stored.identity, current, study)):
        raise InputError(
            f"{study.document.origin} differs from the study {stored.name} that is stored, "
            "so their trials cannot be compared:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Undo the change, give it another `name`, or run with --fresh to set the old study aside."
        )


def enter(
    database: Database,
    study: Study,
    data: Dataset,
    child: Child,
    output: Callable[[StudyRecord | None], str],
    fresh: bool,
    observer: Observer,
) -> StudyRecord:
    spec, current, code = study.spec, identify(study, data), code_digests(study)
    definition = json.loads(json.dumps({"values": study.document.values, "folder": str(study.folder)}))
    stored = catalog.find(database, spec.name)
    if stored and not fresh:
        refuse_changes(stored, current, study)
        if changed := [name for name, digest in code.items() if stored.code.get(name, digest) != digest]:
            observer.notice(
                f"Warning: {', '.join(changed)} changed since this study last ran, so new trials may not be "
                "comparable with the old. --fresh starts over."
            )
    resolved = {}
    if fresh or not stored or stored.definition["values"].get("params") != definition["values"].get("params"):
        observer.activity("Loading the libraries and checking the study")
        resolved = child.ask(Inspect())

    def columns(stored: StudyRecord | None) -> dict[str, Any]:
        if stored:
            refuse_changes(stored, current, study)
        return {
            "definition": definition,
            "identity": stored.identity if stored else current,
            "code": code,
            "resolved": stored.resolved if stored else resolved,
            "budget": spec.search.model_dump(include={"trials", "total_epochs", "timeout"}),
            "outputs": list(dict.fromkeys([output(stored), *(stored.outputs if stored else ())])),
        }

    record, aside = catalog.enter(database, spec.name, study.metric, fresh, columns)
    if aside:
        observer.notice(f"The old study is kept as {aside}.")
    return record
