"""Telling apart versions of a variant that has no file, such as a class in a notebook."""

import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from gptlab.config.registry import Variant
from gptlab.plugins.reads import is_users_file
from gptlab.support.files import fingerprint

_seen_empty: dict[int, object] = {}
"""Containers that were once empty, and so are a variant's log or cache and not its settings."""


class Definition:
    """The code of some variants, with the user's functions, classes and values that it names."""

    def __init__(self, variants: Iterable[Variant]) -> None:
        self._seen: dict[int, Any] = {}
        self.fingerprint = fingerprint([self._describe((v.build, v.options)) for v in variants])
        """A hash that changes when the code is edited. Another version of Python changes it too."""

    def source(self) -> str:
        """Return as much of the code's text as Python has kept."""
        texts: list[str] = []
        for each in self._seen.values():
            if isinstance(each, type | FunctionType):
                with suppress(OSError, TypeError):
                    text = inspect.getsource(each)
                    if not any(text in earlier for earlier in texts):
                        texts.append(text)
        return "\n\n".join(map(textwrap.dedent, texts))

    def _describe(self, value: Any) -> Any:
        """Return `value` as nested lists of strings that are equal if it would compute the same."""
        if isinstance(value, bool | int | float | complex | str | bytes | None):
            return repr(value)
        if isinstance(value, type | FunctionType) and _is_from_library(value):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, list | dict | set) and not value:
            _seen_empty[id(value)] = value
        if id(value) in self._seen or id(value) in _seen_empty:
            return "seen"
        self._seen[id(value)] = value
        return self._describe(tuple(_parts(value)))


def _is_from_library(code: type | FunctionType) -> bool:
    """Return whether a class or function comes from Python or an installed package."""
    if "__wrapped__" in vars(code):
        return False
    name = code.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "builtins" or bool(file and name != "__main__" and not is_users_file(file))


def _parts(value: Any) -> Iterator[Any]:
    """Yield what decides how `value` behaves. Of a library's object, that is its name or type."""
    match value:
        case type():
            yield from value.__bases__
            for name, member in vars(value).items():
                # Python and dataclasses add data of their own under such names, line numbers too.
                if callable(member) or not (name.startswith("__") or name == "_abc_impl"):
                    yield name, member
        case _ if inspect.getattr_static(value, "__wrapped__", None) is not None:
            yield value.__wrapped__
        case FunctionType():
            yield value.__code__, value.__defaults__, value.__kwdefaults__
            yield from _values_named_by(value)
        case CodeType():
            yield value.co_code, value.co_names, value.co_consts
        case MethodType():
            yield value.__func__, value.__self__
        case property():
            yield value.fget
        case functools.partial():
            yield value.func, value.args, tuple(value.keywords.items())
        case dict():
            yield from value.items()
        case list():
            yield from value
        case set() | frozenset():
            yield from sorted(map(repr, value))
        case Tensor() if not value.is_meta:
            yield hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).digest()
        case nn.Module():
            settings = [(k, v) for k, v in vars(value).items() if k[0] != "_" and k != "training"]
            yield type(value), *settings, *value.children(), *value.parameters(recurse=False)
        case SimpleNamespace() | argparse.Namespace():
            yield from vars(value).items()
        case _ if dataclasses.is_dataclass(type(value)) or not _is_from_library(type(value)):
            yield type(value), tuple(getattr(value, "__dict__", {}).items())
        case np.ndarray() | np.generic():
            yield repr(value.tolist())
        case _:
            yield getattr(value, "__name__", type(value))


def _values_named_by(function: FunctionType) -> Iterator[Any]:
    """Yield the global and enclosing variables that a function reads and never assigns."""
    codes = [function.__code__]
    for code in codes:  # the list grows as inner functions are found
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    instructions = [each for code in codes for each in dis.get_instructions(code)]
    assigned = {i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = {
        each.argval: function.__globals__.get(each.argval)
        for each in instructions
        if each.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    attributes = [name for code in codes for name in code.co_names]
    for name, value in values.items():
        if name in assigned:
            continue
        yield value
        if isinstance(value, ModuleType) and is_users_file(vars(value).get("__file__") or "<"):
            yield tuple(vars(value).get(attribute) for attribute in attributes)
