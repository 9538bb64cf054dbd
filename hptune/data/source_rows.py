"""Finds each split's rows in their source again, with all of its columns."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from hptune.config.schema import DataSpec, Split
from hptune.data.dataset import SPLITS, Dataset
from hptune.data.loading import layouts_for, read_split
from hptune.data.row_keys import has_distinct_lines
from hptune.data.shapes import Shape
from hptune.data.table import Table


def source_rows(data: Dataset, spec: DataSpec, shapes: Sequence[Shape], folder: Path) -> dict[str, pa.Table]:
    """A source without columns of its own, such as a CoNLL file, gives the rows as the task reads them."""

    @cache
    def read(source: Split) -> Table:
        return read_split(spec, source, folder, shapes, layouts_for(shapes), keeps_rows=True)

    roles = {name: role for role, name in data.columns.items() if isinstance(name, int)}
    splits = dict(data.splits)
    for split in filter(splits.__contains__, SPLITS):
        if data.shapes[split].source != "table" or data.searches_corpus(split):
            continue
        table = read(split if getattr(spec, split) else "train")
        if table.layout == "table" and has_distinct_lines(table):
            columns = table.originals or table.columns
            names = table.names or [roles.get(n, f"column_{n}") for n in range(len(columns))]
            rows = np.flatnonzero(np.isin(table.lines, data.lines[split]))
            splits[split] = pa.Table.from_arrays(columns, names[: len(columns)]).take(rows)
    return splits
