"""Flags made at run time from options, so that a plugin's look like ours."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter

from gptlab import Experiment
from gptlab.config import (
    GROUPS,
    Layer,
    Option,
    Registry,
    key_of,
    keys_of,
    options_of,
    parse_layer,
    show,
)
from gptlab.plugins import load_registry
from gptlab_experiments.cli.arguments import BETWEEN_PATHS, split_toml
from gptlab_experiments.study.plan import StudyOptions

_ABSENT = "\0"
"""No argument can hold this, whereas `--qk-norm None` is a value that overrides a lower layer."""
_GROUPS = {
    name: Group(name.capitalize(), sort_key=index)
    for index, name in enumerate(
        ["study", "model", "variants", "data", "training", "machine", "output"]
    )
}
_GROUP_OF = {option.key: name for name, group in GROUPS.items() for option in options_of(group)}
_GROUP_OF |= {"size": "model"} | dict.fromkeys(keys_of(StudyOptions), "study")


@Parameter(name="*", group=Group("Any command", sort_key=99))
@dataclass(frozen=True, kw_only=True)
class Common:
    json: Annotated[bool, Parameter(help="Print one JSON object.", negative=())] = False
    plugin: Annotated[list[str] | None, Parameter(help="A .py file with variants.")] = None
    config: Annotated[Path | None, Parameter(help="A TOML file, keyed like the flags.")] = None

    def plugins(self) -> list[str]:
        return [*split_toml(self.config)[1], *(self.plugin or [])]

    def registry(self, experiment: Experiment | None = None) -> Registry:
        return load_registry([*self.plugins(), *(experiment.plugins if experiment else ())])

    def layers(self, flags: object) -> list[Layer]:
        return [split_toml(self.config)[0], given(flags)]

    def settings(self, flags: object, only_typed: Iterable[str] = ()) -> dict[str, Any]:
        """For a command that takes only some options. A file may also hold those of training."""
        from_file = {key_of(key): value for key, value in self.layers(flags)[0].items()}
        if others := {key: from_file[key] for key in from_file if not hasattr(flags, key)}:
            parse_layer(
                {key: others[key] for key in others.keys() - set(keys_of(StudyOptions))},
                self.registry(),
            )
        own = from_file.keys() - others.keys() - set(only_typed)
        return {key: from_file[key] for key in own} | given(flags)


NO_COMMON = Common()


def given(flags: object) -> dict[str, Any]:
    values = dict(vars(flags))
    if values.get("data"):
        values["data"] = [path for joined in values["data"] for path in joined.split(BETWEEN_PATHS)]
    return {key: value for key, value in values.items() if value not in (None, _ABSENT)}


def flags_for(options: Iterable[Option], registry: Registry, grouped: bool = True) -> Any:
    """A dataclass for cyclopts. Values stay text, since the core parses them for every source."""
    fields = []
    for option in options:
        choices = get_args(option.kind) if get_origin(option.kind) is Literal else ()
        choices = tuple(registry.names(option.slot)) if option.slot else choices
        listed = f" One of: {', '.join(map(str, choices))}." if choices else ""
        kind: Any = list[str] | None if option.key == "data" else str
        kind = bool | None if option.kind is bool else kind
        parameter = Parameter(
            help=option.help + listed,
            group=_GROUPS[_GROUP_OF.get(option.key, "variants")] if grouped else None,
            show_default=option.default is not None and show(option.default),
            metavar=_metavar(option),
            json_list=False,
        )
        absent = dataclasses.field(default=_ABSENT if kind is str else None)
        fields.append((option.key, Annotated[kind, parameter], absent))
    flags = dataclasses.make_dataclass("Flags", fields, kw_only=True)
    flags.__module__ = __name__  # or cyclopts shows no flags
    return Parameter(name="*")(flags)


def _metavar(option: Option) -> str | None:
    if option.slot or get_origin(option.kind) is Literal:
        return "NAME"
    return None if option.kind is bool else {int: "N", float: "X"}.get(option.kind, "VALUE")


def with_flags(command: Any, flags: Any) -> Any:
    """Give the command's `flags` parameter a type that exists only at run time."""
    command.__annotations__["flags"] = flags
    command.__kwdefaults__["flags"] = flags()
    return command
