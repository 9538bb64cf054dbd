"""Finds the splits that go with the data that a user names."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hptune.config.paths import local_path
from hptune.core.errors import InputError
from hptune.data.beir import is_beir
from hptune.data.row_checks import media_kind, no_task_for
from hptune.data.saved_datasets import SPLIT_NAMES, is_saved_dataset, saved_splits

_MEDIA_SAMPLE = 500
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


def locate(location: str) -> dict[str, str]:
    """The keys of `data` that name sources: the one given, and those that clearly belong with it."""
    path = local_path(location, Path.cwd())
    if path is None:
        return {"train": location}
    if (path / "dataset_dict.json").is_file():
        return {"train": location, **dict.fromkeys(saved_splits(path), location)}
    if is_beir(location, Path.cwd()):
        return {"beir": location}
    if path.is_dir() and not is_saved_dataset(path):
        files = sorted(file.name for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        files = [name for name in files if not media_kind(f"./{name}")]
        if not any(map(_TRAIN.search, files)):
            _refuse_media(map(str, itertools.islice(path.rglob("*.*"), _MEDIA_SAMPLE)), location)
        if not files:
            raise InputError("the folder holds no file.", "Name a data file, or a folder with one.", place=location)
        if len(found := [name for name in files if _TRAIN.search(name)] or files) != 1:
            cause = "cannot tell which file to train on."
            raise InputError(cause, f"Name it: {', '.join(found[:10])}.", place=location)
        location, path = str(Path(location, found[0])), path / found[0]
    _refuse_media([str(path)], location)
    sources = {"train": location}
    if named := _TRAIN.search(path.name):
        before, after = map(re.escape, (path.name[: named.start()], path.name[named.end() :]))
        for split in ("validation", "test"):
            pattern = re.compile(f"{before}({'|'.join(SPLIT_NAMES[split])}){after}", re.IGNORECASE)
            if len(found := [file.name for file in path.parent.glob("*") if pattern.fullmatch(file.name)]) == 1:
                sources[split] = str(Path(location).with_name(found[0]))
    return sources


def _refuse_media(files: Iterable[str], location: str) -> None:
    kinds = Counter(map(media_kind, files))
    if kinds and (kind := kinds.most_common(1)[0][0]):
        cause, fix = no_task_for(kind)
        raise InputError(f"it holds {kind}, and {cause}", fix, place=location)
