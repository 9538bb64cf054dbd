"""Parquet files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from hptune.core.errors import InputError, one_line
from hptune.data.limits import ExpansionLimit
from hptune.data.table import Table


def read_parquet(raw: bytes, origin: str, limit: ExpansionLimit) -> Table:
    try:
        limit.check(_sizes(raw))
        return Table.from_arrow(ParquetFile(pa.BufferReader(raw)).read(), origin)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, RecursionError) as error:
        raise InputError(f"the Parquet file is damaged ({one_line(error)}).", "Write it again.", place=origin) from None


def _sizes(raw: bytes) -> Iterator[int]:
    """The sizes that the file states, and then those of the texts that it stores once and repeats."""
    metadata = ParquetFile(pa.BufferReader(raw)).metadata
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    yield from (chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks)
    repeated = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    # pyarrow cannot read delta-encoded pages into a dictionary.
    repeated -= {chunk.path_in_schema for chunk in chunks if any("DELTA" in name for name in chunk.encodings)}
    file = ParquetFile(pa.BufferReader(raw), read_dictionary=list(repeated))
    for index in range(len(groups) if repeated else 0):
        yield from (_text_size(chunk) for column in file.read_row_group(index).columns for chunk in column.chunks)


def _text_size(column: pa.Array) -> int:
    if isinstance(column, pa.DictionaryArray):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
    if isinstance(column, pa.StructArray):
        return sum(map(_text_size, column.flatten()))
    return _text_size(column.values) if hasattr(column, "values") else 0
