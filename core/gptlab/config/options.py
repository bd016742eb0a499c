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
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
_NUMBER_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}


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
    from_source: Callable[[Any], Any] | None = None,
) -> T:
    """Return a field for a variant's options dataclass, with its help and its valid range.

    `slot` means that the value names a variant of that slot, whose options then apply too. `derive`
    computes the value from the model's shape when the option is left at None. `from_source` gets
    the settings of the model of --init-from, and returns a default that suits that, or None.
    """
    bounds = {"above": above, "at_least": at_least, "below": below, "at_most": at_most}
    return setting(default, help, **bounds, slot=slot, derive=derive, from_source=from_source)


def setting(default: T, help: str, **traits: Any) -> T:
    """Return a dataclass field for one of gptlab's own flags. `traits` are fields of `Option`."""
    return dataclasses.field(default=default, metadata={"gptlab": {"help": help, **traits}})


def flag(key: str) -> str:
    """Return the command-line flag for a setting's key: `batch_size` gives `--batch-size`."""
    return f"--{hyphenated(key)}"


def hyphenated(key: str) -> str:
    """Return a setting's key as arms and reports spell it: `batch_size` gives `batch-size`."""
    return key.replace("_", "-")


def key_of(spelling: str) -> str:
    """Return the setting's key for a flag or a TOML key: `--batch-size` gives `batch_size`."""
    return spelling.strip().lstrip("-").replace("-", "_")


def format_value(value: Any) -> str:
    """Format a setting's value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(format_value(item) for item in value)
    if isinstance(value, float):
        return f"{value:.12g}"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


@dataclass(frozen=True)
class Option:
    """The definition of one setting: its type, default and range, and how gptlab treats it."""

    key: str
    field: str
    """The name of its dataclass field. A variant's option has the variant's name in `key` too."""
    kind: Any
    """The type of its value, apart from None."""
    optional: bool
    """Whether its value may be None."""
    default: Any
    help: str = ""
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    slot: str | None = None
    """The slot whose variants its value names, if any."""
    by_layer: bool = False
    """Whether its variants can be limited to some layers with @."""
    derive: Callable[[Any], Any] | None = None
    """A function that computes the value if it is None. It gets earlier settings as attributes."""
    from_source: Callable[[Any], Any] | None = None
    """A function from the settings of --init-from's model to another default, or to None."""
    affects: Literal["experiment", "run", "nothing"] = "experiment"
    """What a different value gives: another experiment, another run of it, or the same run.

    Run names and comparisons mention only the first kind. A study retrains for the first two.
    """
    private: bool = False
    """Whether it reveals something about the user's files, and so is not sent to W&B."""
    resumable: bool = False
    """Whether a resumed run may change it, because that changes the results only by rounding."""
    repeatable: bool = False
    """Whether it can be given several times, which makes a tuple. One value is not wrapped."""
    is_path: bool = False
    """Whether it is a path, which is stored as an absolute path and compared by its content."""
    inherit: Literal["fixed", "vocabulary", "shape"] | None = None
    """When --init-from sets it.

    "fixed" is always, "vocabulary" is if the source has a tokenizer, and "shape" is unless a flag
    sets it.
    """

    def parse(self, value: Any) -> Any:
        """Convert a value from a flag, TOML, JSON or Python to this option's type, and check it."""
        is_free_text = self.kind is str and not self.slot
        words_for_none = ("None",) if is_free_text else ("None", "none", "null")
        if self.optional and (value is None or value in words_for_none):
            return None
        if self.slot and isinstance(value, list | tuple):
            value = "+".join(map(str, value))
        if self.repeatable and isinstance(value, list | tuple):
            values = tuple(dict.fromkeys(self._parse_scalar(item, self.kind) for item in value))
            if len(values) > 1:
                return values
            return self.parse(values[0] if values else None)
        if typing.get_origin(self.kind) is tuple:
            return self._parse_tuple(value)
        return self._parse_scalar(value, self.kind)

    def _parse_tuple(self, value: Any) -> tuple[Any, ...]:
        """Convert a list, or text such as `0.9,0.95` or `3:1`, to this option's tuple type."""
        item_types = typing.get_args(self.kind)
        if isinstance(value, str) and item_types[0] is not str:
            value = value.strip("[]() ").replace(",", " ").replace(":", " ").split()
        items = value if isinstance(value, list | tuple) else [value]
        if ... not in item_types and len(items) != len(item_types):
            raise self._invalid_value_error(value, f"{len(item_types)} values separated by commas")
        return tuple(self._parse_scalar(item, item_types[0]) for item in items)

    def _parse_scalar(self, value: Any, kind: Any) -> Any:
        """Convert one value to the type `kind`, and raise if it is outside this option's range."""
        if typing.get_origin(kind) is Literal:
            choices = {str(choice): choice for choice in typing.get_args(kind)}
            if str(value) not in choices:
                raise unknown_name_error(flag(self.key), str(value), choices)
            return choices[str(value)]
        try:
            parsed = _convert(value, kind)
        except (KeyError, ValueError, OverflowError):
            raise self._invalid_value_error(value, _TYPE_DESCRIPTIONS[kind]) from None
        for name, satisfies in _BOUNDS.items():
            limit = getattr(self, name)
            if limit is not None and not satisfies(parsed, limit):
                raise self._invalid_value_error(
                    value, f"{name.replace('_', ' ')} {format_value(limit)}"
                )
        return parsed

    def _invalid_value_error(self, value: Any, expected: str) -> GptlabError:
        """Return the error that says that this flag must be `expected`, and not `value`."""
        return GptlabError(f"{flag(self.key)} must be {expected}, not {format_value(value)!r}.")


def _convert(value: Any, kind: type) -> Any:
    """Convert `value` to a str, bool, int or float. An int may be written `10k`, `2M` or `1e6`."""
    if kind is str:
        if not isinstance(value, str | int | float | os.PathLike) or value == "":
            raise ValueError
        return str(value)
    text = str(value).strip().lower()
    if kind is bool:
        return _BOOLEANS[text]
    if kind is int and re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if kind is int and text[-1:] in _NUMBER_SUFFIXES:
        number = round(float(text[:-1]) * _NUMBER_SUFFIXES[text[-1]], 3)
    else:
        number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


@functools.cache
def options_of(owner: type, prefix: str = "") -> tuple[Option, ...]:
    """Return an `Option` for each field of the dataclass `owner`, with `prefix` before its key."""
    hints = typing.get_type_hints(owner)
    options = []
    for field in dataclasses.fields(owner):
        traits = field.metadata.get("gptlab", {})
        hint = hints[field.name]
        if traits.get("repeatable"):  # its hint is `X | tuple[X, ...] | None`
            hint = typing.get_args(hint)[0] | None
        kind, optional = _unwrap_optional(hint)
        scalar = typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else kind
        is_supported = scalar in _TYPE_DESCRIPTIONS or typing.get_origin(scalar) is Literal
        if field.default is dataclasses.MISSING or not is_supported:
            raise GptlabError(
                f"Option {owner.__name__}.{field.name} needs a default and one of these types: "
                "bool, int, float, str, a Literal, or a tuple of one of them. It may also allow "
                "None."
            )
        options.append(
            Option(prefix + field.name, field.name, kind, optional, field.default, **traits)
        )
    return tuple(options)


def keys_of(owner: type) -> list[str]:
    """Return the keys of the settings that the dataclass `owner` defines."""
    return [option.key for option in options_of(owner)]


def parse_into(owner: type[T], values: Mapping[str, Any]) -> T:
    """Parse `values` into an instance of the settings dataclass `owner`. Unknown keys raise."""
    options = {option.key: option for option in options_of(cast(type, owner))}
    unknown = [key for key in values if key not in options]
    if unknown:
        raise unknown_name_error("setting", unknown[0], options)
    return owner(**{key: options[key].parse(value) for key, value in values.items()})


def _unwrap_optional(hint: Any) -> tuple[Any, bool]:
    """Return `(X, True)` for the type hint `X | None`, and `(hint, False)` for any other."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
        if len(kinds) == 1:
            return kinds[0], True
    return hint, False


def with_derived(values: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """Return `values` with missing options at their defaults, and derived ones computed if None."""
    settings = dict(values)
    for each in options:
        settings.setdefault(each.key, each.default)
        if settings[each.key] is None and each.derive:
            settings[each.key] = each.derive(types.SimpleNamespace(**settings))
    return settings
