"""What a command takes, and one call of it. Flags are made from options, a plugin's included."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from gptlab import GptlabError, option
from gptlab.config import (
    CORE_OPTIONS,
    GROUPS,
    Option,
    Registry,
    flag,
    format_value,
    key_of,
    keys_of,
    options_of,
    parse_overrides,
    read_toml,
)
from gptlab.plugins import load_registry
from gptlab.support import did_you_mean, note
from gptlab_experiments.catalog import is_file, protocol_in
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.arguments import read_words
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.recipes import plugins_among


@dataclass(frozen=True)
class _Common:
    json: bool = option(False, "Print one JSON object.")
    plugin: str | None = option(None, "A .py file with variants, readers, listeners or a protocol.")
    config: str | None = option(None, "A TOML file, keyed like the flags.")


T = TypeVar("T")
_SECTIONS = {"study": StudyOptions, **GROUPS, "any command": _Common}
_OTHERS = "flags"


@dataclass(frozen=True)
class Argument:
    name: str
    help: str
    count: Literal["?", "*"] | None = None
    names_experiments: bool = False


@dataclass(frozen=True)
class Call:
    words: list[str]
    """All that was typed."""
    arguments: list[str]
    typed: dict[str, Any]
    from_file: dict[str, Any]
    options: Mapping[str, Option]
    plugins: list[str]
    registry: Registry
    json: bool

    def settings(self, only_typed: Iterable[str] = ()) -> dict[str, Any]:
        """For a command that takes only some options. A file may also hold those of training."""
        from_file = {key_of(key): value for key, value in self.from_file.items()}
        others = from_file.keys() - self.options.keys() - set(keys_of(StudyOptions))
        parse_overrides({key: from_file[key] for key in others}, self.registry)
        own = (from_file.keys() & self.options.keys()) - set(only_typed)
        return {key: from_file[key] for key in own} | self.typed

    def show(self, result: T, as_text: Callable[[T], None]) -> None:
        printing.print_json(result) if self.json else as_text(result)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GptlabError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class Command:
    run: Callable[[Call], int | None]
    """Returns the exit status, or None for 0. Its docstring is its help."""
    arguments: Sequence[Argument]
    own_options: Callable[[Registry], Iterable[Option]]
    first: Sequence[str]
    """The keys of the few flags that a newcomer needs."""
    examples: Sequence[str]

    def options(self, registry: Registry) -> dict[str, Option]:
        return {each.key: each for each in (*self.own_options(registry), *options_of(_Common))}

    def read(self, words: Sequence[str], everything: Sequence[str]) -> Call:
        """Plugins bring flags, so `words` are read once for the plugins, and again with them."""
        others, flags = read_words(words, self.options(Registry()), self.experiments)
        from_file = read_toml(Path(flags["config"])) if "config" in flags else {}
        listed = from_file.pop("plugin", [])
        plugins = [
            *map(str, listed if isinstance(listed, list) else [listed]),
            *flags.get("plugin", ()),
        ]
        recipe = str(flags.get("protocol", from_file.get("protocol")))
        plugins += filter(is_file, [recipe])
        named = (
            [*filter(is_file, [*others, flags.get("experiment", "")])] if self.experiments else []
        )
        registry = load_registry([*plugins, *plugins_among(named)])
        for failure in registry.failures:
            note(failure)
        registry.announce()
        options = self.options(registry)
        others, flags = read_words(words, options, self.experiments)
        for key in flags.keys() - options.keys():
            hint = did_you_mean(flag(key), map(flag, options))
            raise GptlabError(f"This command has no option {flag(key)}.{hint} --help lists them.")
        if is_file(recipe):  # what is stored is its name, since a stored path is never run
            (flags if "protocol" in flags else from_file)["protocol"] = protocol_in(
                recipe, registry
            )
        json = flags.get("json", False)
        typed = {key: value for key, value in flags.items() if key not in keys_of(_Common)}
        return Call([*everything], others, typed, from_file, options, plugins, registry, json)

    @property
    def experiments(self) -> float:
        """How many its arguments can name."""
        return sum(math.inf if a.count == "*" else 1 for a in self.arguments if a.names_experiments)

    def parser(self, name: str, registry: Registry) -> argparse.ArgumentParser:
        """For counting the arguments, and for --help."""
        shapes = {None: "{}", "?": "[{}]", "*": "[{}...]"}
        usage = " ".join(
            [name, *(shapes[a.count].format(a.name) for a in self.arguments), "[FLAGS]"]
        )
        examples = "".join(f"\n  run-exp {words}" for words in self.examples)
        about = f"{self.run.__doc__}\n{examples}"
        parser = _Parser(name, usage, about, formatter_class=argparse.RawDescriptionHelpFormatter)
        for argument in self.arguments:
            parser.add_argument(argument.name, nargs=argument.count, help=argument.help)
        options = self.options(registry)
        sections = {"to begin with": [options[key] for key in self.first]}
        for title, listed in self.sections(registry).items():
            sections[title] = [each for each in listed if each.key not in self.first]
        for title, listed in sections.items():
            group = parser.add_argument_group(title)
            for each in listed:
                text = described(each, registry)
                text += "" if each.default is None else f" [default: {format_value(each.default)}]"
                group.add_argument(flag(each.key), help=text.replace("%", "%%"), **_shape(each))
        return parser

    def sections(self, registry: Registry) -> dict[str, list[Option]]:
        """Its options under their titles. Only those of a command that builds a model need many."""
        options = self.options(registry)
        home = {key: title for title, group in _SECTIONS.items() for key in keys_of(group)}
        home |= {"size": "model"} | dict.fromkeys(registry.owners, "variants")
        home |= {"minutes": "study"} if "seeds" in options else {}
        home = home if "layers" in options else dict.fromkeys(keys_of(_Common), "any command")
        titles = [*_SECTIONS, "variants", _OTHERS] if "layers" in options else [_OTHERS, *_SECTIONS]
        return {t: [o for k, o in options.items() if home.get(k, _OTHERS) == t] for t in titles}


def command(
    *arguments: Argument,
    options: Callable[[Registry], Iterable[Option]] = lambda _: (),
    first: Sequence[str] = (),
    examples: Sequence[str] = (),
) -> Callable[[Callable[[Call], int | None]], Command]:
    return lambda run: Command(run, arguments, options, first, examples)


def described(option: Option, registry: Registry) -> str:
    choices = get_args(option.kind) if get_origin(option.kind) is Literal else ()
    choices = tuple(registry.names(option.slot)) if option.slot else choices
    choices = tuple(registry.protocols) if option.key == "protocol" else choices
    choices = tuple(registry.formats) if option == CORE_OPTIONS["format"] else choices
    return option.help + (f" One of: {', '.join(map(str, choices))}." if choices else "")


def _shape(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        is_off = option.default is False
        return {"action": "store_true" if is_off else argparse.BooleanOptionalAction}
    is_a_name = option.slot or get_origin(option.kind) is Literal
    return {"metavar": "NAME" if is_a_name else {int: "N", float: "X"}.get(option.kind, "VALUE")}
