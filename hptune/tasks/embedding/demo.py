"""The demo's data: docstrings, and the functions that they describe."""

from hptune.data.demo_data import csv_files, docstring_pairs


def data_files() -> dict[str, str]:
    return csv_files(("anchor", "positive"), docstring_pairs(), held_out=500)
