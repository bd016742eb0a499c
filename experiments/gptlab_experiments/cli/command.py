"""Defining a command and parsing one call of it. Flags are made from options, plugins' too."""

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
from gptlab_experiments.cli.arguments import parse_words
from gptlab_experiments.study.parse_arms import plugins_of_arms
from gptlab_experiments.study.plan import StudyOptions


@dataclass(frozen=True)
class _CommonOptions:
    json: bool = option(False, "Print one JSON object.")
    plugin: str | None = option(
        None, "Load variants, formats, listeners or a protocol from a .py file."
    )
    config: str | None = option(None, "Read settings from a TOML file, keyed like the flags.")


T = TypeVar("T")
_SECTIONS = {"study": StudyOptions, **GROUPS, "any command": _CommonOptions}
_OTHERS = "flags"


@dataclass(frozen=True)
class Argument:
    """A positional argument of a command. `count` is argparse's `nargs`."""

    name: str
    help: str
    count: Literal["?", "*"] | None = None
    names_experiments: bool = False
    is_trusted: bool = True
    """Whether an experiment's file may be imported into this process before it is checked."""


@dataclass(frozen=True)
class Call:
    """One parsed call of a command, with its plugins loaded."""

    words: list[str]
    """The whole command line."""
    arguments: list[str]
    typed: dict[str, Any]
    """The flags that were typed, by key."""
    from_file: dict[str, Any]
    """The settings in the --config file."""
    options: Mapping[str, Option]
    plugins: list[str]
    registry: Registry
    json: bool

    def settings(self, only_typed: Iterable[str] = ()) -> dict[str, Any]:
        """Return this command's settings: those in the --config file, overridden by the flags.

        The file may also hold training settings, which are checked and left out. Keys in
        `only_typed` are never taken from it.
        """
        from_file = {key_of(key): value for key, value in self.from_file.items()}
        others = from_file.keys() - self.options.keys() - set(keys_of(StudyOptions))
        parse_overrides({key: from_file[key] for key in others}, self.registry)
        own = (from_file.keys() & self.options.keys()) - set(only_typed)
        return {key: from_file[key] for key in own} | self.typed

    def show(self, result: T, as_text: Callable[[T], None]) -> None:
        """Print `result` as JSON under --json, and otherwise by calling `as_text` on it."""
        if self.json:
            printing.print_json(result)
        else:
            as_text(result)


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises GptlabError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise argparse's `message` as a GptlabError that points to --help."""
        raise GptlabError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class Command:
    """A subcommand of `run-exp`: its function, its arguments and its flags."""

    run: Callable[[Call], int | None]
    """Returns the exit status, or None for 0. Its docstring is its help."""
    arguments: Sequence[Argument]
    own_options: Callable[[Registry], Iterable[Option]]
    first: Sequence[str]
    """The keys of the few flags that a newcomer needs."""
    examples: Sequence[str]

    def options(self, registry: Registry) -> dict[str, Option]:
        """Return all of the command's flags by key, with those that every command takes."""
        return {
            each.key: each for each in (*self.own_options(registry), *options_of(_CommonOptions))
        }

    def parse(self, words: Sequence[str], command_line: Sequence[str]) -> Call:
        """Parse the `words` after the command's name, read --config, and load the plugins."""
        # Plugins add flags, so the words are parsed once to find the plugins, and again with them.
        others, flags = parse_words(words, self.options(Registry()), self.max_experiments)
        from_file = read_toml(Path(flags["config"])) if "config" in flags else {}
        listed = from_file.pop("plugin", [])
        plugins = [
            *map(str, listed if isinstance(listed, list) else [listed]),
            *flags.get("plugin", ()),
        ]
        protocol = str(flags.get("protocol", from_file.get("protocol")))
        plugins += filter(is_file, [protocol])
        named = (
            [*filter(is_file, [*others, flags.get("experiment", "")])]
            if self.max_experiments and all(each.is_trusted for each in self.arguments)
            else []
        )
        registry = load_registry([*plugins, *plugins_of_arms(named)])
        for failure in registry.failures:
            note(failure)
        registry.announce()
        options = self.options(registry)
        others, flags = parse_words(words, options, self.max_experiments)
        if unknown := [flag(key) for key in flags if key not in options]:
            hint = did_you_mean(unknown[0], map(flag, options))
            raise GptlabError(f"This command has no option {unknown[0]}.{hint} --help lists them.")
        if is_file(protocol):  # its name is stored, since a stored path is never run
            source = flags if "protocol" in flags else from_file
            source["protocol"] = protocol_in(protocol, registry)
        json = flags.get("json", False)
        typed = {key: value for key, value in flags.items() if key not in keys_of(_CommonOptions)}
        return Call([*command_line], others, typed, from_file, options, plugins, registry, json)

    @property
    def max_experiments(self) -> float:
        """The number of experiments that the command's positional arguments can name."""
        return sum(math.inf if a.count == "*" else 1 for a in self.arguments if a.names_experiments)

    def parser(self, name: str, registry: Registry) -> argparse.ArgumentParser:
        """Return an argparse parser, which is used only to count the arguments and for --help."""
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
                text = help_text(each, registry)
                text += "" if each.default is None else f" [default: {format_value(each.default)}]"
                group.add_argument(
                    flag(each.key), help=text.replace("%", "%%"), **_argparse_arguments(each)
                )
        return parser

    def sections(self, registry: Registry) -> dict[str, list[Option]]:
        """Return the command's flags, grouped under the titles that --help shows."""
        options = self.options(registry)
        section_of = {key: title for title, group in _SECTIONS.items() for key in keys_of(group)}
        section_of |= {"size": "model"} | dict.fromkeys(registry.owners, "variants")
        if "jobs" in options:
            section_of["minutes"] = "study"
        titles = [*_SECTIONS, "variants", _OTHERS]
        if "layers" not in options:  # a command that builds no model has too few flags to sort
            section_of = dict.fromkeys(keys_of(_CommonOptions), "any command")
            titles = [_OTHERS, *_SECTIONS]
        return {
            t: [o for k, o in options.items() if section_of.get(k, _OTHERS) == t] for t in titles
        }


def command(
    *arguments: Argument,
    options: Callable[[Registry], Iterable[Option]] = lambda _: (),
    first: Sequence[str] = (),
    examples: Sequence[str] = (),
) -> Callable[[Callable[[Call], int | None]], Command]:
    """Return a decorator that turns a function into a `Command`."""
    return lambda run: Command(run, arguments, options, first, examples)


def help_text(option: Option, registry: Registry) -> str:
    """Return a flag's help, followed by the values that it accepts if they can be listed."""
    choices: Iterable[object]
    if option == CORE_OPTIONS["format"]:
        choices = registry.format_names()
    elif option.key == "protocol":
        choices = registry.protocols
    elif option.slot:
        choices = registry.names(option.slot)
    elif get_origin(option.kind) is Literal:
        choices = get_args(option.kind)
    else:
        return option.help
    return f"{option.help} One of: {', '.join(map(str, choices))}."


def _argparse_arguments(option: Option) -> dict[str, Any]:
    """Return the keyword arguments that make argparse show this flag's type in --help."""
    if option.kind is bool:
        is_off = option.default is False
        return {"action": "store_true" if is_off else argparse.BooleanOptionalAction}
    is_a_name = option.slot or get_origin(option.kind) is Literal
    return {"metavar": "NAME" if is_a_name else {int: "N", float: "X"}.get(option.kind, "VALUE")}
