"""The demo's data: docstrings of the ten largest packages, labelled with their package."""

from collections import Counter

from hptune.data.demo_data import csv_files, docstring_pairs


def data_files() -> dict[str, str]:
    rows = [(sentence, function.partition(".")[0]) for sentence, function in docstring_pairs()]
    largest = dict(Counter(package for _, package in rows).most_common(10))
    return csv_files(("text", "label"), [(text, package) for text, package in rows if package in largest], held_out=250)
