"""What a stored study remembers of its data."""

from typing import Any

from hptune.storage.catalog import StudyRecord


def stored_summary(record: StudyRecord) -> dict[str, dict[str, Any]]:
    """In the form of `Dataset.summary`."""
    parts = {key.removeprefix("data."): str(text).split(" rows with digest ") for key, text in record.identity.items()}
    return {name: {"rows": int(cells[0]), "digest": cells[1]} for name, cells in parts.items() if len(cells) == 2}
