"""What is on offer: variants by slot and name, and protocols and formats by name."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab.config.choices import Choice, join_choices, parse_choices
from gptlab.config.formats import Format
from gptlab.config.options import Option, flag, key_of, options_of
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS, SIZE, SLOTS
from gptlab.events import Listener
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, unknown_name_error


class ModifierBase:
    """What a `Modifier` is, less torch: it goes on top of another variant of its slot."""


@dataclass(frozen=True)
class Variant:
    """One way to fill a slot.

    `build` is called with the slot's spec, and with an instance of `options` if there is one.
    The fields of that frozen dataclass become flags that start with the variant's name.
    """

    slot: str
    name: str
    build: Callable[..., Any]
    options: type | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "slot", key_of(self.slot))  # lm-head, as its flag has it
        if self.slot not in SLOTS:
            raise unknown_name_error("slot", self.slot, SLOTS)
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", self.name):
            raise GptlabError(
                f"A variant's name becomes a flag, so {self.name!r} must start with a letter and "
                "have at most 40 lower-case letters, digits, hyphens or underscores."
            )
        if is_modifier(self) and self.slot not in MODEL_SLOTS:
            raise GptlabError(f"{self.name} is a Modifier, and {flag(self.slot)} takes none.")
        if self.options is not None and not dataclasses.is_dataclass(self.options):
            raise GptlabError(f"The options of variant {self.name} must be a dataclass.")


def is_modifier(variant: Variant) -> bool:
    return isinstance(variant.build, type) and issubclass(variant.build, ModifierBase)


def as_flag(variant: Variant) -> str:
    return f"{flag(variant.slot)} {variant.name}"


def options_for(variant: Variant) -> tuple[Option, ...]:
    return options_of(variant.options, key_of(variant.name) + "_") if variant.options else ()


@dataclass(frozen=True)
class Origin:
    """Where a plugin came from."""

    kind: Literal["package", "file", "memory"]
    name: str
    version: str | None = None
    path: Path | None = None
    source: str | None = None
    """A fingerprint of its `files` when it was loaded, or the version of gptlab's own numerics."""
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


class ExperimentBase:
    """What an `Experiment` is, less the means to train."""

    name: str
    _overrides: tuple[Mapping[str, Any], ...]


def overrides_of(named: ExperimentBase) -> tuple[Mapping[str, Any], ...]:
    return named._overrides


@dataclass(frozen=True)
class Protocol:
    """A recipe for comparisons: settings that stand above the defaults and below any experiment."""

    name: str
    layers: tuple[Mapping[str, Any], ...]
    help: str
    origin: Origin


def _clash(one: Variant, other: Variant) -> bool:
    flags, others = ({option.key for option in options_for(each)} for each in (one, other))
    return (one.slot, one.name) == (other.slot, other.name) or bool(flags & others)


class Registry:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[Variant, Origin]] = {}
        self.options: dict[str, Option] = CORE_OPTIONS | {"size": SIZE}
        self.owners: dict[str, Variant] = {}
        self.protocols: dict[str, Protocol] = {}
        self.listener_hooks: list[Callable[[], list[Listener]]] = []
        self.formats: dict[str, tuple[Format, Origin]] = {}
        self.format_by_suffix: dict[str, str] = {}
        self.is_in_memory = False
        """Whether a listener or a reader has no file, and so serves only runs in this process."""
        self.files: list[Path] = []
        """The plugin files that the user named."""
        self.failures: list[str] = []
        """Installed plugins that could not be imported, each with its error."""
        self.overridable: dict[Variant, Origin] = {}
        """Those that give way, whether or not they have had to."""
        self.notices: list[str] = []

    def add(self, variant: Variant, origin: Origin, overridable: bool = False) -> None:
        """Register a variant. An `overridable` one yields to another with its name or a flag."""
        if overridable:
            self.overridable[variant] = origin
        for other, its_origin in [*self._entries.values()]:
            if _clash(variant, other) and overridable != (other in self.overridable):
                loser, winner = (variant, its_origin) if overridable else (other, origin)
                self.notices.append(
                    f"{winner} takes the place of gptlab's own {as_flag(loser)}. A stored run "
                    "keeps the one that trained it."
                )
                if overridable:
                    return
                self._remove(other)
        if taken := self._entries.get((variant.slot, variant.name)):
            raise GptlabError(
                f"Two plugins define {as_flag(variant)}: {taken[1]} and {origin}. "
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

    def _remove(self, variant: Variant) -> None:
        del self._entries[variant.slot, variant.name]
        for option in options_for(variant):
            del self.options[option.key], self.owners[option.key]

    def with_builtins(self, variants: Iterable[Variant]) -> "Registry":
        """A copy with some that were set aside, and without those that took their places."""
        restored = copy.copy(self)
        restored._entries, restored.options = dict(self._entries), dict(self.options)
        restored.owners = dict(self.owners)
        for variant in variants:
            for other in [other for other in restored if _clash(variant, other)]:
                restored._remove(other)
            restored.add(variant, self.overridable[variant], overridable=True)
        return restored

    def announce(self) -> None:
        while self.notices:
            note(self.notices.pop(0))

    def add_format(self, format: Format, origin: Origin) -> None:
        """It takes over the name or the suffixes of one of gptlab's own."""
        claimed = [format.name, *map(self.format_by_suffix.get, format.suffixes)]
        for name in self.formats.keys() & claimed:
            if (other := self.formats[name][1]).name != "gptlab":
                raise GptlabError(
                    f"Two plugins read the same files: {other} as {name}, and {origin} as "
                    f"{format.name}. Leave one out, or change its name and its suffixes."
                )
        self.formats[format.name] = format, origin
        self.format_by_suffix |= dict.fromkeys(format.suffixes, format.name)

    def add_protocol(self, protocol: Protocol) -> None:
        taken = self.protocols.setdefault(protocol.name, protocol)
        if taken.layers != protocol.layers:
            raise GptlabError(
                f"Two plugins define --protocol {protocol.name}: {taken.origin} and "
                f"{protocol.origin}. Rename one of them."
            )

    def protocol(self, name: str) -> Protocol:
        if name not in self.protocols:
            remedy = ["A protocol of your own needs --plugin FILE.py.", *self.failures]
            raise unknown_name_error("--protocol", name, self.protocols, "\n".join(remedy))
        return self.protocols[name]

    def __iter__(self) -> Iterator[Variant]:
        variants = (variant for variant, _ in self._entries.values())
        return iter(sorted(variants, key=lambda v: (SLOTS.index(v.slot), v in self.overridable)))

    def __contains__(self, slot_and_name: tuple[str, str]) -> bool:
        return slot_and_name in self._entries

    def names(self, slot: str) -> list[str]:
        return [variant.name for variant in self if variant.slot == slot]

    def get(self, slot: str, name: str) -> Variant:
        if (slot, name) not in self:
            remedy = ["A variant of your own needs --plugin FILE.py.", *self.failures]
            raise unknown_name_error(flag(slot), name, self.names(slot), "\n".join(remedy))
        return self._entries[slot, name][0]

    def origin(self, variant: Variant) -> Origin:
        return self._entries[variant.slot, variant.name][1]

    def stack(self, slot: str, value: str, layer: int | None = None) -> list[Variant]:
        """What `value` means in a layer, or outside them: one variant, and then its modifiers."""
        chosen = {c: self.get(slot, c.name) for c in parse_choices(value) if c.covers(layer)}
        whole = [choice for choice, variant in chosen.items() if not is_modifier(variant)]
        # One that is meant for this layer comes before one that is meant for all.
        rivals = [choice for choice in whole if choice.layers] or whole
        if len(names := [*dict.fromkeys(choice.name for choice in rivals)]) > 1:
            remedy = f", or give one some layers only, as in {names[0]}+{names[1]}@1%2"
            raise GptlabError(
                f"{flag(slot)} {value}: {names[0]} and {names[1]} cannot be combined, since each "
                f"fills the whole slot{'' if layer is None else f' in layer {layer}'}. Keep one"
                f"{remedy if CORE_OPTIONS[slot].by_layer and layer is None else ''}."
            )
        base = self.get(slot, names[0] if names else CORE_OPTIONS[slot].default)
        return [base, *{v.name: v for v in chosen.values() if is_modifier(v)}.values()]

    def canonical(self, slot: str, value: str) -> str:
        """One spelling for one stack, so that its runs have one name and are compared as one."""
        choices = [*dict.fromkeys(parse_choices(value))]
        if any((slot, choice.name) not in self for choice in choices):
            return value  # a higher layer of settings may yet replace it

        def rank(choice: Choice) -> int:
            return 2 if is_modifier(self.get(slot, choice.name)) else int(bool(choice.layers))

        others = [choice for choice in choices if choice != Choice(CORE_OPTIONS[slot].default)]
        return join_choices(
            *sorted(others if others and all(map(rank, others)) else choices, key=rank)
        )

    def selected(self, settings: Mapping[str, Any]) -> list[Variant]:
        """The variants that `settings` name: in a slot, or through another variant's option."""
        found: list[Variant] = []
        layers = settings.get("layers", CORE_OPTIONS["layers"].default)

        def visit(option: Option, wrappers: tuple[Variant, ...]) -> None:
            value = settings.get(option.key, option.default)
            if option.slot is None or value is None:
                return
            for variant in self._named_by(option, value, layers):
                if variant in wrappers:
                    raise GptlabError(
                        f"{flag(option.key)} {value} would put {variant.name} inside itself."
                    )
                if variant not in found:
                    found.append(variant)
                for inner in options_for(variant):
                    visit(inner, (*wrappers, variant))

        for option in CORE_OPTIONS.values():
            visit(option, ())
        return found

    def _named_by(self, option: Option, value: str, layers: int) -> list[Variant]:
        assert option.slot
        limited = [choice for choice in parse_choices(value) if choice.layers is not None]
        if limited and not option.by_layer:
            able = ", ".join(flag(key) for key, each in CORE_OPTIONS.items() if each.by_layer)
            raise GptlabError(
                f"{flag(option.key)} holds for the whole model, so drop @{limited[0].layers}. "
                f"These can differ by layer: {able}."
            )
        for choice in limited:
            if not any(map(choice.covers, range(layers))):
                raise GptlabError(
                    f"{flag(option.key)} {choice} names no layer: with --layers {layers} they "
                    f"are 0 to {layers - 1}."
                )
        places = [None, *(range(layers) if limited else ())]
        return [variant for layer in places for variant in self.stack(option.slot, value, layer)]
