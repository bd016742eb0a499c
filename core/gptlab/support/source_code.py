"""A fingerprint of Python source that changes only when the code might compute something else."""

import ast
from collections.abc import Iterable
from pathlib import Path

from gptlab.support.files import fingerprint

_MESSAGE_CALLS = {"GptlabError", "Interrupted", "ValueError", "note", "Noted"}
"""The arguments of these calls are only shown to the user. Any other string counts as code."""


def source_fingerprint(files: Iterable[Path]) -> str:
    """Hash the code in `files`, ignoring formatting, comments, docstrings and messages."""
    return fingerprint([code_tree(parse_file(file)) for file in files])


def parse_file(file: Path) -> ast.Module:
    """Return the file's syntax tree, which is empty if the file is not valid Python."""
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.parse("")  # a file beside a plugin that is never imported


def code_tree(node: object) -> object:
    """Convert a syntax tree to nested lists, without its docstrings and messages.

    `ast.dump` and `ast.unparse` would not do, since their output differs between Python versions.
    """
    if isinstance(node, list):
        return [code_tree(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _MESSAGE_CALLS:
        return code_tree(node.func)
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *([name, code_tree(value)] for name, value in fields)]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
