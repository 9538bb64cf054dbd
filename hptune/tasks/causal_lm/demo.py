"""The demo's data: Python signatures with their docstrings, as running text."""

from hptune.data.demo_data import docstring_pairs, split_rows


def data_files() -> dict[str, str]:
    pairs = docstring_pairs()
    texts = [f'def {function.rpartition(".")[2]}:\n    """{sentence}"""\n\n' for sentence, function in pairs]
    return {f"{split}.txt": "".join(part) for split, part in split_rows(texts, held_out=100).items()}
