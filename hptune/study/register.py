"""Creates a study in its storage, or joins the stored one if the study file still describes it."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hptune.config.study import Study, StudyData
from hptune.data.model_inputs import ModelInputs
from hptune.search.code_versions import comparable, edited, with_version
from hptune.storage import catalog
from hptune.storage.artifacts import check_output
from hptune.storage.catalog import StudyRecord
from hptune.storage.database import Database
from hptune.study import projects
from hptune.study.baselines import baselines
from hptune.study.code import code_digests, scored_code
from hptune.study.identity import identity, refuse_changes
from hptune.study.open import Target
from hptune.study.outline import outline
from hptune.study.variables import as_run, with_digests
from hptune.study.warm_start import borrowed
from hptune.tracking.observer import Tracker


def register(
    database: Database,
    target: Target,
    study: Study,
    data: StudyData,
    inspect: Callable[[], object],
    fresh: bool,
    tracker: Tracker,
    keep_scores: bool = False,
) -> StudyRecord:
    """`inspect` runs the checks that need the libraries: for a new or outdated study, and for new `params`."""
    current, code, scored = identity(study, data), code_digests(study.document), scored_code(study)
    definition = json.loads(json.dumps({"values": study.document.values, "as_run": as_run(study)}))
    if study.shortlist:
        definition["shortlist"] = asdict(study.shortlist)
    if simple_models := baselines(study):
        definition["baselines"] = {study.secrets.hide(baseline.key): baseline.subject for baseline in simple_models}
    if data and study.spec.data and study.task.predictor:
        definition["inputs"] = asdict(ModelInputs.of(study.task.name, study.spec.data, data))
    # A score on running text is a mean over its tokens, of which a few rows hold many.
    if data and data.shapes["validation"].source != "text":
        definition["validation_examples"] = data.examples("validation")
    check_output(target.output())
    stored = catalog.find(database, study.spec.name)
    joined = None if fresh else stored
    if joined:
        target.refuse_other_project(joined, database)
        refuse_changes(joined, study, data, current)
        if code and not target.stored and projects.is_new_folder(joined, study.document, database.file):
            tracker.notice(f"This continues the study {joined.name} that last ran in {joined.definition['folder']}.")
    is_new = not joined or joined.definition["values"].get("params") != definition["values"].get("params")
    if is_new or study.older_revision:
        tracker.activity("Checking the study")
        inspect()
    warm_start = borrowed(database, study, joined.warm_start if joined else {})

    def columns(stored: StudyRecord | None) -> dict[str, Any]:
        # Checked again inside the transaction, because another worker may have created the study meanwhile.
        if stored:
            refuse_changes(stored, study, data, current)
            if projects.other_code(stored, study.document):
                target.refuse_other_project(stored, database)
        here = definition | projects.location_record(study.folder, database.file, stored)
        # Screening is a part of the study's time.
        screening = min(study.shortlist.seconds, (study.spec.search.timeout or math.inf) / 2) if study.shortlist else 0
        return {
            **({} if stored else {"active_seconds": screening}),
            "definition": stored.definition if stored and target.unpacked else here,
            "identity": stored.identity if stored else with_digests(study, current),
            "code": with_version(stored.code if stored else [], code, scored, keep_scores),
            "budget": study.spec.search.model_dump(include={"trials", "total_epochs", "timeout"}),
            "outputs": list(dict.fromkeys([target.output(), *(stored.outputs if stored else ())])),
            "warm_start": warm_start,
            # An objective that suggests its own parameters adds to the outline as it runs.
            "outline": stored.outline if stored and study.task.suggests_params else study.secrets.hide(outline(study)),
            "overlaps": data.overlaps if data else [],
            "stopped": False,
        }

    record, old_name = catalog.enter(database, study.spec.name, study.goals, fresh, columns)
    if old_name:
        tracker.notice(f"The old study is kept as {old_name}.")
    if joined and (names := ", ".join(edited(joined.code[-1], scored))):
        if len(joined.code) - 1 in comparable(record.code):
            tracker.notice(f"{names} changed since this study last ran. The earlier trials keep their scores.")
        else:
            effect = "Trials of other code now guide the search, but cannot win."
            fix = "If the edit changes no score, run with --keep-scores."
            tracker.notice(f"{names} changed since this study last ran. {effect} {fix}")
    return record
