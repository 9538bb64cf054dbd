"""Digests of the user's code that a study runs."""

from collections.abc import Collection

import xxhash

from hptune.config.document import Document
from hptune.config.sources import source_files
from hptune.config.study import Study
from hptune.core.source_text import without_layout
from hptune.search.code_versions import Digests


def code_digests(document: Document, skipped_keys: Collection[str] = ()) -> Digests:
    """Of each source file, and of each function or class that was given as an object."""
    digests, objects = {}, document.objects
    for name, path in source_files(document, skipped_keys).items():
        source = path.read_bytes()
        code = without_layout(source, path.name, imported="command" not in document.values)
        digests[name] = [xxhash.xxh3_64_hexdigest(source), xxhash.xxh3_64_hexdigest(code)]
    kept = (reference for reference in objects.fingerprints if objects.keys[reference] not in skipped_keys)
    return digests | {reference: objects.fingerprints[reference] for reference in kept}


def scored_code(study: Study) -> Digests:
    """The part of the code that a trial's score depends on."""
    skipped_keys = [] if study.goals.bounds else ["extra_metrics"]
    if not any(shape.source == "code" for shape in study.task.shapes):
        # The rows that a loader returns have a digest of their own.
        skipped_keys.append("data")
    return code_digests(study.document, skipped_keys)
