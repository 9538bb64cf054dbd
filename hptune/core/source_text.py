"""A source file without its comments and its layout, which change nothing that it computes."""

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def is_main_guard(node: ast.AST) -> bool:
    match node:
        case ast.If(ast.BoolOp(ast.And(), [test, *_]) | test):
            is_equality = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)
            sides = list(ast.iter_child_nodes(test)) if is_equality else []
            return {getattr(side, "id", getattr(side, "value", None)) for side in sides} >= {"__name__", "__main__"}
    return False


@functools.lru_cache(maxsize=1024)
def without_layout(source: bytes, name: str, imported: bool = True) -> bytes:
    """`name` tells the language. The `if __name__ == "__main__"` block of an `imported` file is left out."""
    if Path(name).suffix != ".py":
        return _script_without_layout(source, name)
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return source
    # An Optuna script's guard may make its objective or its constraints.
    for node in module.body if imported and b".optimize(" not in source else ():
        if isinstance(node, ast.If) and is_main_guard(node):
            node.body = []
    # A program may read its docstring, as docopt does for the defaults of its flags.
    return "\0".join(_words(module, keeps_docstrings=b"__doc__" in source)).encode()


def _words(module: ast.Module, keeps_docstrings: bool) -> Iterator[str]:
    """Empty fields are left out. They are what `ast.dump` writes differently from one Python to the next."""
    pending: list[Any] = [module]
    for value in pending:
        if isinstance(value, ast.Constant):
            yield repr(value.value)
        elif isinstance(value, ast.AST):
            fields = {name: field for name, field in ast.iter_fields(value) if field not in (None, [])}
            yield f"{type(value).__name__}({','.join(fields)})"
            pending += fields.values()
        elif isinstance(value, list):
            kept = [item for item in value if keeps_docstrings or not _is_docstring(item)]
            yield f"[{len(kept)}]"
            pending += kept
        else:
            yield repr(value)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _script_without_layout(source: bytes, name: str) -> bytes:
    from pygments.lexers import find_lexer_class_for_filename
    from pygments.token import Comment, Text

    if not (lexer := find_lexer_class_for_filename(name)):
        return source
    parts = []
    for kind, text in lexer().get_tokens(source.decode(errors="surrogateescape")):
        if kind in Text or kind in (Comment, Comment.Single, Comment.Multiline):
            # Marked, so that white space inside a string is left as it is.
            text = "".join("\1" if char == "\n" else "\0" for char in text) if kind in Comment else text
            text = re.sub(r"[ \t]", "\0", text).replace("\n", "\1")
        parts.append(text)
    spaced = re.sub("[\0\1]+", lambda match: "\1" if "\1" in match[0] else "\0", "".join(parts))
    return spaced.strip("\0\1").encode(errors="surrogateescape")
