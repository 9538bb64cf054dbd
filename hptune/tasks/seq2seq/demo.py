"""The demo's data: a function's package and docstring, and its name in words."""

from hptune.data.demo_data import csv_files, docstring_pairs


def data_files() -> dict[str, str]:
    rows = []
    for sentence, function in docstring_pairs():
        package, *_, name = function.partition("(")[0].split(".")
        rows.append((package, sentence, name.replace("_", " ")))
    return csv_files(("package", "docstring", "name"), rows, held_out=200)
