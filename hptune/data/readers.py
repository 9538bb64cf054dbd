"""Reads a table from a file, a URL, the Hub or a user's function."""

import io
import lzma
import re
import zlib
from pathlib import Path

import fsspec

from hptune.config.paths import local_path
from hptune.core.errors import InputError, one_line
from hptune.core.user_code import is_reference
from hptune.data.conll import is_conll, read_conll
from hptune.data.decoding import decode
from hptune.data.delimited import is_header_line, is_tabular, read_delimited
from hptune.data.json_rows import read_json
from hptune.data.labelled_lines import is_fasttext, read_fasttext, read_labelled_lines, starts_with_labels
from hptune.data.limits import ExpansionLimit
from hptune.data.loaders import call_loader, read_hub
from hptune.data.prose import read_prose
from hptune.data.saved_datasets import is_saved_dataset, read_saved
from hptune.data.table import Layout, ReadOptions, Table

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]1AY&SY": "bz2", rb"\xfd7zXZ\0": "xz"}
"""By first bytes, since a download may be unpacked and keep its name."""


def read_table(location: str, folder: Path, options: ReadOptions) -> Table:
    if location.startswith("hf:") and not location.startswith("hf://"):
        return read_hub(location)
    if is_reference(location):
        return call_loader(location, folder, options.split, options.keeps_rows)
    path, origin = _locate(location, folder)
    if path and is_saved_dataset(path):
        return read_saved(path, origin, options.split)
    try:
        return _read_file(str(path or location), origin, options)
    except MemoryError:
        raise InputError("there is not enough memory to read it.", "Use a part of the file.", place=origin) from None


def read_lines(location: str, folder: Path, encoding: str | None) -> tuple[str, list[str]]:
    """What messages call a small text file, and its lines."""
    path, origin = _locate(location, folder)
    text, _ = decode(_read_bytes(str(path or location), origin), origin, encoding)
    return origin, re.split(r"\r\n?|\n", text.lstrip("\ufeff").strip())


def _locate(location: str, folder: Path) -> tuple[Path | None, str]:
    if path := local_path(location, folder):
        return path, str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    # A URL's user and query may hold credentials.
    return None, re.sub(r"(?<=://)[^/]*@|\?.*", "", location)


def _read_file(location: str, origin: str, options: ReadOptions) -> Table:
    raw = _read_bytes(location, origin)
    limit = ExpansionLimit(origin, len(raw))
    raw = _decompress(raw, origin, limit)
    if raw[:4] == b"PK\x03\x04":
        from hptune.data.spreadsheets import read_workbook

        return read_workbook(raw, origin, options, limit)
    if raw[:4] == b"PAR1":
        from hptune.data.parquet import read_parquet

        return read_parquet(raw, origin, limit)
    text, notices = decode(raw, origin, options.encoding)
    del raw
    has_quoted_return = "\r" in text and bool(re.match(r'(?:[^"]*+"[^"\r]*+")*+[^"]*+"', text))
    # Files that were joined keep their byte order marks.
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    table = _read_text(text, origin, options)
    table.notices += notices
    table.lost_crlf &= has_quoted_return
    return table


def _read_text(text: str, origin: str, options: ReadOptions) -> Table:
    suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", origin.lower())).suffix
    starts_as_json = suffix not in (".csv", ".tsv") and re.match(r'\s*+\[?\s*+\{\s*+"', text)
    if starts_as_json or suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(text, origin, options)
    match layout := _layout(text, suffix, options):
        case "prose":
            table = read_prose(text, origin)
        case "conll":
            table = read_conll(text, origin, options)
        case "fasttext":
            table = read_fasttext(text, origin, options.several_labels)
        case "labelled lines":
            table = read_labelled_lines(text, origin)
        case "lines":
            lines = enumerate(text.rstrip("\n").split("\n"), 1)
            table = Table.from_records(((number, [line]) for number, line in lines), origin, has_lines=True)
        case "table":
            table = read_delimited(text, origin, options)
    table.layout = layout
    return table


def _layout(text: str, suffix: str, options: ReadOptions) -> Layout:
    possible, first_line = options.layouts, text[:1000].lstrip().partition("\n")[0].strip()
    if "conll" in possible and is_conll(text, needs_tags=not options.keeps_rows):
        return "conll"
    if suffix == ".csv" or is_header_line(first_line, options.is_column_name):
        return "table"
    if "fasttext" in possible and is_fasttext(text):
        return "fasttext"
    if possible == ("conll",):
        return "conll"
    if suffix == ".tsv":
        return "table"
    if len(possible) == 1:
        return possible[0]
    if "lines" in possible and "\t" not in first_line and text.strip():
        # Sentences often have as many commas each.
        return "table" if any(map(options.is_column_name, re.split(r'[,;|"]', first_line))) else "lines"
    if "table" in possible and is_tabular(text):
        return "table"
    if "labelled lines" in possible and starts_with_labels(text, expected="prose" not in possible):
        return "labelled lines"
    return "prose" if "prose" in possible else "table"


def _read_bytes(location: str, origin: str) -> bytes:
    try:
        if "://" in location:
            filesystem, path = fsspec.core.url_to_fs(location)
            return filesystem.cat_file(path)
        return Path(location).read_bytes()
    except FileNotFoundError:
        fix = "Paths in a study file start from that file's folder."
        raise InputError("no such file.", fix, place=origin, flag_fix="Check the path.") from None
    except IsADirectoryError:
        fix = "Name a file in it, or use `data.beir` for a BEIR set."
        raise InputError("this is a folder.", fix, place=origin) from None
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(f"cannot read it: {one_line(error).replace(location, origin)}", place=origin) from None


def _decompress(raw: bytes, origin: str, limit: ExpansionLimit) -> bytes:
    name = next((name for start, name in _COMPRESSIONS.items() if re.match(start, raw)), None)
    if name is None:
        return raw
    try:
        with fsspec.compression.compr[name](io.BytesIO(raw), mode="rb") as file:
            # The first pass keeps nothing, so a refusal takes no memory.
            limit.check(map(len, iter(lambda: file.read(1 << 20), b"")))
            file.seek(0)
            return file.read()
    except (EOFError, OSError, zlib.error, lzma.LZMAError):
        raise InputError(f"the {name} file is cut short or damaged.", "Copy it again.", place=origin) from None
