"""Reading Python source: what it computes, and whether importing it has side effects."""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path

from gptlab.support.files import fingerprint

_MESSAGE_CALLS = {
    *("GptlabError", "Interrupted", "ValueError", "NotImplementedError", "_NotTileableError"),
    *("note", "Noted"),
}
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


def has_side_effects(source: bytes) -> bool:
    """Return whether importing this source does more than import and define names.

    Setting an attribute or calling a function for its effect, as a patch does, is more.
    """
    try:
        return any(map(_is_side_effect, ast.parse(source).body))
    except (SyntaxError, ValueError):
        return False  # a file beside a plugin that is never imported


def _is_side_effect(node: ast.AST) -> bool:
    """Return whether a part of a module's top level can change an object that already exists."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
            return False
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
            return any(map(_is_side_effect, node.orelse))
        case ast.Expr():
            return not _is_docstring(node)
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            return True
    return any(map(_is_side_effect, ast.iter_child_nodes(node)))


def holds_only_settings(source: bytes) -> bool:
    """Return whether this source defines no code, and imports only gptlab and Python's library."""
    allowed = {"gptlab", "gptlab_experiments", *sys.stdlib_module_names}
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        is_code = isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda)
        if is_code or any(name.partition(".")[0] not in allowed for name in names):
            return False
    return True
