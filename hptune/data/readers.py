"""Reads a table from wherever `data.train` and its kin point."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pyarrow as pa

from hptune.config.code import is_reference
from hptune.config.errors import InputError, one_line
from hptune.config.paths import local_path
from hptune.data.delimited import is_tabular, read_delimited
from hptune.data.json_rows import read_json
from hptune.data.loaders import call_loader, read_hub
from hptune.data.prose import read_prose
from hptune.data.saved_datasets import is_saved_dataset, read_saved
from hptune.data.table import Table

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Hints:
    """What the study file and the task say of a source."""

    is_column_name: Callable[[str], bool]
    split: str = "train"
    header: bool | None = None
    sheet: str | None = None
    prose: bool | None = False
    """Whether a text file with no known header is running text. With None, it is unless its lines have like cells."""


def read_table(location: str, folder: Path, hints: Hints) -> Table:
    if location.startswith("hf:") and not location.startswith("hf://"):
        return read_hub(location)
    if is_reference(location):
        return call_loader(location, folder, hints.split)
    path = local_path(location, folder)
    # A URL's user and query may hold credentials.
    origin = _shortest(path) if path else re.sub(r"(?<=://)[^/]*@|\?.*", "", location)
    if path and is_saved_dataset(path):
        return read_saved(path, origin, hints.split)
    raw = _read_bytes(str(path or location), origin)
    if raw[:4] == b"PK\x03\x04":
        from hptune.data.spreadsheets import read_workbook

        return read_workbook(raw, origin, hints.sheet, hints.header, hints.is_column_name)
    if raw[:4] == b"PAR1":
        return _read_parquet(raw, origin)
    text, notices = _decode(raw, origin)
    del raw
    table = _read_text(text, origin, hints)
    table.notices += notices
    return table


def _read_text(text: str, origin: str, hints: Hints) -> Table:
    suffix = Path(origin.lower().removesuffix(".gz")).suffix
    if suffix not in (".csv", ".tsv"):
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*+\[?\s*+\{\s*+"', text):
            return read_json(text, origin)
        prose = not is_tabular(text) if hints.prose is None else hints.prose
        if prose and sum(map(hints.is_column_name, _first_cells(text))) < 2:
            return read_prose(text, origin)
    return read_delimited(text, origin, hints.header, hints.is_column_name)


def _first_cells(text: str) -> list[str]:
    return re.split(r'[\t,;|"]+', text[:1000].lstrip().partition("\n")[0].strip())


def _shortest(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _read_bytes(location: str, origin: str) -> bytes:
    try:
        if "://" in location:
            filesystem, path = fsspec.core.url_to_fs(location)
            raw = filesystem.cat_file(path)
        else:
            raw = Path(location).read_bytes()
        return gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    except FileNotFoundError:
        raise InputError(f"{origin}: no such file. Paths in a study file start from that file's folder.") from None
    except IsADirectoryError:
        raise InputError(f"{origin}: this is a folder. Name a file in it, or use `data.beir` for a BEIR set.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{origin}: the gzip file is cut short or damaged. Copy it again.") from None
    except Exception as error:
        raise InputError(f"{origin}: cannot read it: {one_line(error).replace(location, origin)}") from None


def _decode(raw: bytes, origin: str) -> tuple[str, list[str]]:
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8-sig")
    if encoding == "utf-8-sig" and (zero := raw.find(b"\0", 0, 4096)) >= 0:
        line = raw.count(b"\n", 0, zero) + 1
        raise InputError(
            f"{origin}:{line}: it holds a NUL byte, so it is not text that hptune reads. "
            "Save it as UTF-8 CSV, JSON Lines or xlsx."
        )
    try:
        # Files that were joined keep their marks.
        return raw.decode(encoding).replace("\n\ufeff", "\n").lstrip("\ufeff"), []
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        # Where some of the file is sound UTF-8, another encoding would garble that part.
        if encoding == "utf-8-sig" and raw.decode("utf-8", "ignore").isascii():
            try:
                return raw.decode("cp1252"), [f"{origin}:{line}: not UTF-8, so the file is read as Windows-1252."]
            except UnicodeDecodeError:
                pass
        raise InputError(f"{origin}:{line}: these bytes are not valid text. Save the file as UTF-8.") from None


def _read_parquet(raw: bytes, origin: str) -> Table:
    import pyarrow.parquet

    try:
        return Table.from_arrow(pyarrow.parquet.ParquetFile(pa.BufferReader(raw)).read(), origin)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{origin}: the Parquet file is damaged ({one_line(error)}). Write it again.") from None
