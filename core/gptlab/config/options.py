"""Options: dataclass fields that become flags, TOML keys and W&B columns."""

import dataclasses
import functools
import math
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from gptlab.support.errors import GptlabError, unknown_name_error

T = TypeVar("T")

_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}
_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_TRUTH |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def option(
    default: T,
    help: str = "",
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    slot: str | None = None,
    derive: Callable[[Any], Any] | None = None,
) -> T:
    """A field of an options dataclass, with its help and the range that it accepts.

    `slot` says that the value names a variant of that slot, whose options then apply too.
    `derive` computes the value from the model's shape when the option is left at None.
    """
    bounds = {"above": above, "at_least": at_least, "below": below, "at_most": at_most}
    return setting(default, help, **bounds, slot=slot, derive=derive)


def setting(default: T, help: str, **traits: Any) -> T:
    """`option` for gptlab's own flags, which may have any of the traits of an `Option`."""
    return dataclasses.field(default=default, metadata={"gptlab": {"help": help, **traits}})


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def key_of(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_")


def format_value(value: Any) -> str:
    """A value as it is typed after a flag."""
    if isinstance(value, list | tuple):
        return ",".join(format_value(item) for item in value)
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Option:
    """One setting, and all that the rest of gptlab needs to know about it."""

    key: str
    field: str
    kind: Any
    optional: bool
    default: Any
    help: str = ""
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    slot: str | None = None
    by_layer: bool = False
    """Its variants can be given to some layers only."""
    derive: Callable[[Any], Any] | None = None
    """Its value when left at None, from an object with the settings before it as attributes."""
    affects: Literal["experiment", "run", "nothing"] = "experiment"
    """Another value makes another experiment, another run of the same one, or the same run.

    Names and comparisons tell of the first kind. A study retrains for either of the first two.
    """
    private: bool = False
    """It tells of the user's own files, so W&B does not get it."""
    resumable: bool = False
    """A resume may change it, since that alters what is learnt by no more than rounding."""
    repeatable: bool = False
    """Given several times, it is a tuple. Given once, it stays the value that it always was."""
    is_path: bool = False
    """It is stored in full, and counts by the content that it leads to."""
    inherit: Literal["fixed", "vocabulary", "shape"] | None = None
    """--init-from decides it: always, if it has a tokenizer, or unless a flag says otherwise."""

    def parse(self, value: Any) -> Any:
        """The typed value, whether it came from a flag, TOML, JSON or Python."""
        is_free_text = self.kind is str and not self.slot
        nothing = ("None",) if is_free_text else ("None", "none", "null")
        if self.optional and (value is None or value in nothing):
            return None
        if self.slot and isinstance(value, list | tuple):
            value = "+".join(map(str, value))
        if self.repeatable and isinstance(value, list | tuple):
            each = tuple(dict.fromkeys(self._parse_one(item, self.kind) for item in value))
            return each if len(each) > 1 else self.parse(next(iter(each), None))
        if typing.get_origin(self.kind) is not tuple:
            return self._parse_one(value, self.kind)
        item_kind, *rest = typing.get_args(self.kind)
        if isinstance(value, str) and item_kind is not str:
            value = value.strip("[]() ").replace(",", " ").split()
        items = value if isinstance(value, list | tuple) else [value]
        if rest != [...] and len(items) != len(rest) + 1:
            raise self._refusal(value, f"{len(rest) + 1} values separated by commas")
        return tuple(self._parse_one(item, item_kind) for item in items)

    def _parse_one(self, value: Any, kind: Any) -> Any:
        if typing.get_origin(kind) is Literal:
            choices = {str(choice): choice for choice in typing.get_args(kind)}
            if str(value) not in choices:
                raise unknown_name_error(flag(self.key), str(value), choices)
            return choices[str(value)]
        try:
            parsed = _convert(value, kind)
        except (KeyError, ValueError, OverflowError):
            raise self._refusal(value, _KINDS[kind]) from None
        for name, holds in _BOUNDS.items():
            if (limit := getattr(self, name)) is not None and not holds(parsed, limit):
                raise self._refusal(value, f"{name.replace('_', ' ')} {format_value(limit)}")
        return parsed

    def _refusal(self, value: Any, wanted: str) -> GptlabError:
        return GptlabError(f"{flag(self.key)} must be {wanted}, not {format_value(value)!r}.")


def _convert(value: Any, kind: type) -> Any:
    if kind is str:
        if not isinstance(value, str | int | float | os.PathLike) or value == "":
            raise ValueError
        return str(value)
    text = str(value).strip().lower()
    if kind is bool:
        return _TRUTH[text]
    if kind is int and re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    multiple = _MULTIPLES.get(text[-1:]) if kind is int else None
    number = round(float(text[:-1]) * multiple, 3) if multiple else float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


@functools.cache
def options_of(owner: type, prefix: str = "") -> tuple[Option, ...]:
    hints = typing.get_type_hints(owner)
    found = []
    for field in dataclasses.fields(owner):
        details, hint = field.metadata.get("gptlab", {}), hints[field.name]
        is_either = details.get("repeatable")
        kind, optional = _without_none(typing.get_args(hint)[0] | None if is_either else hint)
        items = typing.get_args(kind)[:1] if typing.get_origin(kind) is tuple else (kind,)
        supported = all(item in _KINDS or typing.get_origin(item) is Literal for item in items)
        if field.default is dataclasses.MISSING or not supported:
            raise GptlabError(
                f"Option {owner.__name__}.{field.name} needs a default and one of these types: "
                "bool, int, float, str, a Literal, a tuple of one of them, each with or "
                "without None."
            )
        found.append(
            Option(prefix + field.name, field.name, kind, optional, field.default, **details)
        )
    return tuple(found)


def keys_of(owner: type) -> list[str]:
    return [option.key for option in options_of(owner)]


def parse_into(owner: type[T], given: Mapping[str, Any]) -> T:
    options = {option.key: option for option in options_of(cast(type, owner))}
    for key in given.keys() - options.keys():
        raise unknown_name_error("setting", key, options)
    return owner(**{key: options[key].parse(value) for key, value in given.items()})


def _without_none(hint: Any) -> tuple[Any, bool]:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
        if len(kinds) == 1:
            return kinds[0], True
    return hint, False


def with_derived(values: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """`values`, with each of `options` that is absent at its default, and derived if None."""
    filled = dict(values)
    for each in options:
        if filled.setdefault(each.key, each.default) is None and each.derive:
            filled[each.key] = each.derive(types.SimpleNamespace(**filled))
    return filled
