"""The registry of loaded plugins: variants by slot and name, protocols and file formats."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

from gptlab.config.architecture import Architecture
from gptlab.config.choices import Choice, join_choices, parse_choices
from gptlab.config.formats import Format
from gptlab.config.options import Option, flag, key_of, options_of
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS, SIZE, SLOTS
from gptlab.events import Listener
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, unknown_name_error
from gptlab.support.files import fingerprint


class ModifierBase:
    """The base class of modifiers, which lets this module recognise one without importing it."""

    _slots: ClassVar[Sequence[str]] = MODEL_SLOTS

    def _overridden_hooks(self, base: type) -> tuple[str, ...]:
        """Return the names of this modifier's `on_` methods that are not those of `base`."""
        # A misspelt hook is listed too, so that it can be refused.
        names = (name for name in dir(type(self)) if name.startswith("on_"))
        return tuple(name for name in names if getattr(type(self), name) != vars(base).get(name))


@dataclass(frozen=True)
class Variant:
    """One implementation of a slot, such as RMSNorm for --norm.

    `build` is called with the slot's spec, and with an instance of `options` if there is one.
    The fields of that frozen dataclass become flags that start with the variant's name.
    """

    slot: str
    name: str
    build: Callable[..., Any]
    options: type | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "slot", key_of(self.slot))  # so lm-head is accepted too
        if self.slot not in SLOTS:
            raise unknown_name_error("slot", self.slot, SLOTS)
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", self.name):
            raise GptlabError(
                f"A variant's name becomes a flag, so {self.name!r} must start with a letter and "
                "have at most 40 lower-case letters, digits, hyphens or underscores."
            )
        if is_modifier(self) and self.slot not in cast(ModifierBase, self.build)._slots:
            raise GptlabError(
                f"{self.name} cannot be stacked on {flag(self.slot)}. A Modifier is for a part of "
                "the model, and an OptimizerModifier for --optimizer."
            )
        if self.options is not None and not dataclasses.is_dataclass(self.options):
            raise GptlabError(f"The options of variant {self.name} must be a dataclass.")


def is_modifier(variant: Variant) -> bool:
    """Return whether `variant` stacks on another variant of its slot instead of replacing it."""
    return isinstance(variant.build, type) and issubclass(variant.build, ModifierBase)


def as_flag(variant: Variant) -> str:
    """Return the command-line words that select `variant`, such as `--norm rmsnorm`."""
    return f"{flag(variant.slot)} {variant.name}"


def options_for(variant: Variant) -> tuple[Option, ...]:
    """Return a variant's own options, whose keys start with the variant's name."""
    return options_of(variant.options, key_of(variant.name) + "_") if variant.options else ()


@dataclass(frozen=True)
class Origin:
    """Where a plugin came from."""

    kind: Literal["package", "file", "memory"]
    name: str
    version: str | None = None
    path: Path | None = None
    source: str | None = None
    """A fingerprint of `files` as they were loaded. For gptlab's own code, a numerics version."""
    files: tuple[Path, ...] = ()
    """The plugin's own files, and those beside it that it names in an import statement."""
    contents: Mapping[Path, bytes] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    """The source of `files`, and of any other module of the user's that importing it loaded."""
    has_side_effects: bool = False
    """Whether importing it does more than define names, and so may change any run."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    @property
    def contents_fingerprint(self) -> str:
        """A hash of `contents`, which unlike `source` covers modules loaded in any way."""
        return fingerprint([source.hex() for source in self.contents.values()])

    @property
    def is_builtin(self) -> bool:
        """Whether this is gptlab's own code, as it was released."""
        return is_numerics_version(self.source)


def is_numerics_version(source: str | None) -> bool:
    """Return whether a plugin's `source` is a version such as "v1", and not a hash."""
    return bool(source and source.startswith("v"))


class ExperimentBase:
    """The base class of `Experiment`, which lets plugin loading use one without importing it."""

    name: str
    _overrides: tuple[Mapping[str, Any], ...]


def overrides_of(experiment: ExperimentBase) -> tuple[Mapping[str, Any], ...]:
    """Return the dicts of settings that define `experiment`, from lowest to highest priority."""
    return experiment._overrides


@dataclass(frozen=True)
class Protocol:
    """A named recipe for comparisons. It overrides the defaults, and an experiment overrides it."""

    name: str
    overrides: tuple[Mapping[str, Any], ...]
    help: str
    origin: Origin
    file: Path | None = None
    regimes: Any = None
    """Whatever its file sets under that name, which only a study reads."""


def _conflict(first: Variant, second: Variant) -> bool:
    """Return whether two variants have the same slot and name, or define the same flag."""
    if (first.slot, first.name) == (second.slot, second.name):
        return True
    first_keys = {option.key for option in options_for(first)}
    return any(option.key in first_keys for option in options_for(second))


class Registry:
    """Everything that the loaded plugins provide, with the origin of each."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[Variant, Origin]] = {}
        self.options: dict[str, Option] = CORE_OPTIONS | {"size": SIZE}
        self.owners: dict[str, Variant] = {}
        """The variant that defines each option, by the option's key."""
        self.protocols: dict[str, Protocol] = {}
        self.listener_hooks: list[Callable[[], list[Listener]]] = []
        self.formats: dict[str, tuple[Format, Origin]] = {}
        self.format_by_suffix: dict[str, str] = {}
        self.architectures: dict[str, Architecture] = {}
        """The models of transformers that can be imported and exported, by their model_type."""
        self.is_in_memory = False
        """Whether a listener or a format has no source file, so no other process can load it."""
        self.file_origins: dict[Path, Origin] = {}
        """The plugin files that the user named."""
        self.listener_files: set[Path] = set()
        self.variant_files: set[Path | None] = set()
        """The plugin files that offer a variant, even one that has since been replaced."""
        self.failures: list[str] = []
        """Installed plugins that could not be imported, each with its error."""
        self.overridable: dict[Variant, Origin] = {}
        """The built-in variants that a plugin may replace, including those already replaced."""
        self.notices: list[str] = []
        """Messages about replaced variants that have not been printed yet."""

    @property
    def files(self) -> list[Path]:
        """The paths of the plugin files that the user named."""
        return list(self.file_origins)

    def add(self, variant: Variant, origin: Origin, overridable: bool = False) -> None:
        """Register a variant and its options, and raise if its name or one of its flags is taken.

        An `overridable` variant is dropped instead, if it conflicts with one that is not.
        """
        self.variant_files.add(origin.path)
        if overridable:
            self.overridable[variant] = origin
        for other, other_origin in list(self._entries.values()):
            if not _conflict(variant, other):
                continue
            if overridable and other not in self.overridable:
                self._add_replacement_notice(variant, other_origin)
                return
            if other in self.overridable and not overridable:
                self._add_replacement_notice(other, origin)
                self._remove(other)
        if (variant.slot, variant.name) in self._entries:
            raise GptlabError(
                f"Two plugins define {as_flag(variant)}: {self.origin(variant)} and {origin}. "
                "Rename one of them."
            )
        for option in options_for(variant):
            if option.key in self.options:
                owner = self.owners.get(option.key)
                raise GptlabError(
                    f"{origin} defines {flag(option.key)}, which "
                    f"{self.origin(owner) if owner else 'gptlab'} already has. Rename the option."
                )
        self._entries[variant.slot, variant.name] = variant, origin
        for option in options_for(variant):
            self.options[option.key] = option
            self.owners[option.key] = variant

    def _add_replacement_notice(self, builtin: Variant, plugin: Origin) -> None:
        """Queue the message that `plugin` has replaced a built-in variant."""
        self.notices.append(
            f"{plugin} takes the place of gptlab's own {as_flag(builtin)}. A stored run keeps the "
            "variant that trained it."
        )

    def _remove(self, variant: Variant) -> None:
        """Unregister a variant and its options."""
        del self._entries[variant.slot, variant.name]
        for option in options_for(variant):
            del self.options[option.key], self.owners[option.key]

    def with_builtins(self, variants: Iterable[Variant]) -> "Registry":
        """Return a copy in which these built-in variants are back in place of any replacements."""
        registry = copy.copy(self)
        registry._entries = dict(self._entries)
        registry.options = dict(self.options)
        registry.owners = dict(self.owners)
        for variant in variants:
            for other in list(registry):
                if _conflict(variant, other):
                    registry._remove(other)
            registry.add(variant, self.overridable[variant], overridable=True)
        return registry

    def announce(self) -> None:
        """Print the notices about plugins that have replaced built-in variants, once each."""
        while self.notices:
            note(self.notices.pop(0))

    def add_format(self, format: Format, origin: Origin) -> None:
        """Register a file format. Only a built-in format's name or suffixes may be taken over."""
        names = [format.name, *map(self.format_by_suffix.get, format.suffixes)]
        for name in self.formats.keys() & names:
            _, other = self.formats[name]
            if other.name != "gptlab":
                raise GptlabError(
                    f"Two plugins read the same files: {other} as {name}, and {origin} as "
                    f"{format.name}. Leave one out, or change its name and its suffixes."
                )
        self.formats[format.name] = format, origin
        self.format_by_suffix |= dict.fromkeys(format.suffixes, format.name)

    def format_names(self) -> list[str]:
        """Return the values that --format offers. A name with a leading underscore is private."""
        return [name for name in self.formats if not name.startswith("_")]

    def add_protocol(self, protocol: Protocol) -> None:
        """Register a protocol, and raise if one with other settings already has its name."""
        existing = self.protocols.setdefault(protocol.name, protocol)
        if (existing.overrides, existing.regimes) != (protocol.overrides, protocol.regimes):
            raise GptlabError(
                f"Two plugins define --protocol {protocol.name}: {existing.origin} and "
                f"{protocol.origin}. Rename one of them."
            )

    def protocol(self, name: str) -> Protocol:
        """Return the protocol called `name`, or raise an error that lists the known ones."""
        if name not in self.protocols:
            remedy = ["A protocol of your own needs --plugin FILE.py.", *self.failures]
            raise unknown_name_error("--protocol", name, self.protocols, "\n".join(remedy))
        return self.protocols[name]

    def __iter__(self) -> Iterator[Variant]:
        """Iterate over the variants slot by slot, with a slot's overridable variants last."""
        variants = (variant for variant, _ in self._entries.values())
        return iter(sorted(variants, key=lambda v: (SLOTS.index(v.slot), v in self.overridable)))

    def __contains__(self, slot_and_name: tuple[str, str]) -> bool:
        return slot_and_name in self._entries

    def names(self, slot: str) -> list[str]:
        """Return the names of the variants that are registered for `slot`."""
        return [variant.name for variant in self if variant.slot == slot]

    def get(self, slot: str, name: str) -> Variant:
        """Return the variant `name` of `slot`, or raise an error that lists the known ones."""
        if (slot, name) not in self:
            remedy = [f"There is {as_flag(each)}." for each in self if each.name == name]
            remedy += ["A variant of your own needs --plugin FILE.py.", *self.failures]
            raise unknown_name_error(flag(slot), name, self.names(slot), "\n".join(remedy))
        return self._entries[slot, name][0]

    def origin(self, variant: Variant) -> Origin:
        """Return the package, file or Python object that provided `variant`."""
        return self._entries[variant.slot, variant.name][1]

    def stack(self, slot: str, value: str, layer: int | None = None) -> list[Variant]:
        """Return the base variant and then the modifiers that a slot's `value` selects in `layer`.

        `value` is text such as `gqa+window@0-2`. A `layer` of None means outside the blocks.
        """
        choices = [choice for choice in parse_choices(value) if choice.covers(layer)]
        variants = {choice.name: self.get(slot, choice.name) for choice in choices}
        bases = [choice for choice in choices if not is_modifier(variants[choice.name])]
        # A base that is limited to some layers overrides one that is for all of them.
        bases = [choice for choice in bases if choice.layers] or bases
        names = list(dict.fromkeys(choice.name for choice in bases))
        if len(names) > 1:
            remedy = "Keep one"
            if CORE_OPTIONS[slot].by_layer and layer is None:
                remedy += f", or limit one to some layers, as in {names[0]}+{names[1]}@1%2"
            raise GptlabError(
                f"{flag(slot)} {value}: {names[0]} and {names[1]} cannot be combined, since each "
                f"fills the whole slot{'' if layer is None else f' in layer {layer}'}. {remedy}."
            )
        base = self.get(slot, names[0] if names else CORE_OPTIONS[slot].default)
        return [base, *filter(is_modifier, variants.values())]

    def canonical(self, slot: str, value: str) -> str:
        """Return the standard spelling of a slot's value, so that equal stacks compare equal.

        The base comes first, then bases for some layers, then modifiers. Repeats are dropped, and
        so is the slot's default where it is implied, as it is in the model's slots.
        """
        choices = list(dict.fromkeys(parse_choices(value)))
        if any((slot, choice.name) not in self for choice in choices):
            return value  # not yet an error, since a later override may replace it

        def rank(choice: Choice) -> int:
            """Return 0 for a base for all layers, 1 for a base for some, and 2 for a modifier."""
            if is_modifier(self.get(slot, choice.name)):
                return 2
            return 1 if choice.layers else 0

        others = [choice for choice in choices if choice != Choice(CORE_OPTIONS[slot].default)]
        if slot in MODEL_SLOTS and others and all(rank(choice) > 0 for choice in others):
            choices = others
        return join_choices(*sorted(choices, key=rank))

    def selected(self, settings: Mapping[str, Any]) -> list[Variant]:
        """Return the variants that `settings` name, in a slot or in another variant's option."""
        variants: list[Variant] = []
        layers = settings.get("layers", CORE_OPTIONS["layers"].default)

        def visit(option: Option, wrappers: tuple[Variant, ...]) -> None:
            """Collect the variants that `option` names, and those that their own options name."""
            value = settings.get(option.key, option.default)
            if option.slot is None or value is None:
                return
            for variant in self._variants_named_by(option, value, layers):
                if variant in wrappers:
                    raise GptlabError(
                        f"{flag(option.key)} {value} would put {variant.name} inside itself."
                    )
                if variant not in variants:
                    variants.append(variant)
                for inner in options_for(variant):
                    visit(inner, (*wrappers, variant))

        for option in CORE_OPTIONS.values():
            visit(option, ())
        return variants

    def _variants_named_by(self, option: Option, value: str, layers: int) -> list[Variant]:
        """Return the variants that an option's `value` selects in any of a model's `layers`.

        Raise if the value has an @ that the option does not allow, or that matches no layer.
        """
        assert option.slot
        limited = [choice for choice in parse_choices(value) if choice.layers is not None]
        if limited and not option.by_layer:
            per_layer_flags = ", ".join(
                flag(key) for key, each in CORE_OPTIONS.items() if each.by_layer
            )
            raise GptlabError(
                f"{flag(option.key)} applies to the whole model, so drop @{limited[0].layers}. "
                f"These can differ by layer: {per_layer_flags}."
            )
        for choice in limited:
            if not any(map(choice.covers, range(layers))):
                raise GptlabError(
                    f"{flag(option.key)} {choice} names no layer: with --layers {layers} they "
                    f"are 0 to {layers - 1}."
                )
        places = [None, *(range(layers) if limited else ())]
        return [variant for layer in places for variant in self.stack(option.slot, value, layer)]
