"""Reads a table from wherever `data.train` and its kin point."""

import codecs
import gzip
import inspect
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa

from hptune.config.code import is_reference, load_object
from hptune.config.errors import InputError, missing_extra, one_line, refuse
from hptune.config.paths import local_path
from hptune.data.delimited import read_delimited
from hptune.data.prose import read_prose
from hptune.data.table import Table

_HUB = re.compile(r"hf:([^/:]+/[^/:]+)(?:/([^:]+))?:(.+)")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_table(
    location: str,
    folder: Path,
    split: str,
    header: bool | None,
    is_column_name: Callable[[str], bool],
    prose: bool = False,
) -> Table:
    """With `prose`, a text file that is not plainly a table is read as running text."""
    if location.startswith("hf:") and not location.startswith("hf://"):
        return _read_hub(location)
    if is_reference(location):
        return _call_loader(location, folder, split)
    path = local_path(location, folder)
    # A URL's user and query may hold credentials.
    origin = _shortest(path) if path else re.sub(r"(?<=://)[^/]*@|\?.*", "", location)
    raw = _read_bytes(str(path or location), origin)
    if raw[:4] == b"PAR1":
        return _read_parquet(raw, origin)
    text, notices = _decode(raw, origin)
    suffix = Path(origin.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in (".csv", ".tsv") and re.match(r'\s*\[?\s*\{\s*"', text)
    ):
        table = _read_json(text, origin)
    elif prose and suffix not in (".csv", ".tsv") and sum(map(is_column_name, _first_cells(text))) < 2:
        table = read_prose(text, origin)
    else:
        table = read_delimited(text, origin, header, is_column_name)
    table.notices += notices
    return table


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
    if encoding == "utf-8-sig" and b"\0" in raw[:4096]:
        raise InputError(f"{origin}: this is not text that hptune reads. Save it as UTF-8 CSV, JSON Lines or Parquet.")
    try:
        return raw.decode(encoding), []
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


def _read_json(text: str, origin: str) -> Table:
    # Numbers keep their spelling, so that text which looks like one stays as it was.
    decode = json.JSONDecoder(parse_float=str, parse_int=str).decode
    if re.match(r"\s*\[\s*[{\[\]]", text):
        try:
            return Table.from_records(decode(text), origin)
        except json.JSONDecodeError as error:
            raise InputError(f"{origin}:{error.lineno}: not valid JSON: {error.msg}. Mend this line.") from None
    records, lines, problems = [], [], []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            try:
                records.append(decode(line))
                lines.append(number)
            except json.JSONDecodeError as error:
                problems.append(f"{origin}:{number}: not valid JSON: {error.msg}. Put one whole object on each line.")
    refuse(problems, most=5)
    return Table.from_records(records, origin, lines)


def _read_hub(location: str) -> Table:
    if not (match := _HUB.fullmatch(location)):
        raise InputError(f"{location}: write a Hub data set as hf:OWNER/NAME:SPLIT or hf:OWNER/NAME/CONFIG:SPLIT.")
    try:
        import datasets
    except ImportError:
        raise missing_extra(location, "hub") from None
    datasets.disable_progress_bars()
    try:
        return _from_object(datasets.load_dataset(match[1], match[2], split=match[3]), location)
    except Exception as error:
        raise InputError(f"{location}: cannot load it: {one_line(error)} Check the name and the split.") from None


def _call_loader(reference: str, folder: Path, split: str) -> Table:
    loader = load_object(reference, folder)
    try:
        rows = loader(split=split) if "split" in inspect.signature(loader).parameters else loader()
        return _from_object(rows, reference)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{reference}: the loader raised {one_line(error)}. Fix that and run again.") from error


def _from_object(rows: Any, origin: str) -> Table:
    if isinstance(rows, pa.Table):
        return Table.from_arrow(rows, origin)
    if hasattr(rows, "with_format") and not isinstance(rows, Mapping):
        return Table.from_arrow(rows.with_format("arrow")[:], origin)
    if hasattr(rows, "to_dict") and hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif isinstance(rows, Mapping):
        if len({len(column) for column in rows.values()}) > 1:
            raise InputError(f"{origin}: the columns it returned differ in length. Return the rows of one split.")
        rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
    if not isinstance(rows, Iterable) or isinstance(rows, str):
        raise InputError(
            f"{origin}: it returned {type(rows).__name__}. Return a list of dicts, a dict of columns, "
            "a DataFrame, an Arrow table or a datasets.Dataset."
        )
    return Table.from_records(rows, origin)
