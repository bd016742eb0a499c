"""What is on offer: variants by slot and name, and protocols by name."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab.config.options import Option, flag, key_of, options_of
from gptlab.config.schema import CORE_OPTIONS, SIZE, SLOTS
from gptlab.events import Listener
from gptlab.support.errors import GptlabError, unknown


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
        if self.slot not in SLOTS:
            raise unknown("slot", self.slot, SLOTS)
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", self.name):
            raise GptlabError(
                f"A variant's name becomes a flag, so {self.name!r} must start with a letter and "
                "have at most 40 lower-case letters, digits, hyphens or underscores."
            )
        if self.options is not None and not dataclasses.is_dataclass(self.options):
            raise GptlabError(f"The options of variant {self.name} must be a dataclass.")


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
    """A fingerprint of its `files` as they were when it was loaded."""
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


class NamedSettings:
    """What an `Experiment` is, less the means to train."""

    name: str
    _layers: tuple[Mapping[str, Any], ...]


def layers_of(named: NamedSettings) -> tuple[Mapping[str, Any], ...]:
    return named._layers


@dataclass(frozen=True)
class Protocol:
    """A recipe for comparisons: settings that stand above the defaults and below any experiment."""

    name: str
    layers: tuple[Mapping[str, Any], ...]
    help: str
    origin: Origin


class Registry:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[Variant, Origin]] = {}
        self.options: dict[str, Option] = CORE_OPTIONS | {"size": SIZE}
        self.owners: dict[str, Variant] = {}
        self.protocols: dict[str, Protocol] = {}
        self.listener_hooks: list[Callable[[], list[Listener]]] = []
        self.listens_in_memory = False
        """Whether a listener has no file, and so can hear only runs in this process."""
        self.files: list[Path] = []
        """The plugin files that the user named."""
        self.failures: list[str] = []
        """Installed plugins that could not be imported, each with its error."""

    def add(self, variant: Variant, origin: Origin) -> None:
        if taken := self._entries.get((variant.slot, variant.name)):
            raise GptlabError(
                f"Two plugins define --{variant.slot} {variant.name}: {taken[1]} and {origin}. "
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
            raise unknown("--protocol", name, self.protocols, "\n".join(remedy))
        return self.protocols[name]

    def __iter__(self) -> Iterator[Variant]:
        variants = (variant for variant, _ in self._entries.values())
        return iter(sorted(variants, key=lambda variant: SLOTS.index(variant.slot)))

    def __contains__(self, slot_and_name: tuple[str, str]) -> bool:
        return slot_and_name in self._entries

    def names(self, slot: str) -> list[str]:
        return [variant.name for variant in self if variant.slot == slot]

    def get(self, slot: str, name: str) -> Variant:
        if (slot, name) not in self:
            remedy = ["A variant of your own needs --plugin FILE.py.", *self.failures]
            raise unknown(f"--{slot}", name, self.names(slot), "\n".join(remedy))
        return self._entries[slot, name][0]

    def origin(self, variant: Variant) -> Origin:
        return self._entries[variant.slot, variant.name][1]

    def selected(self, settings: Mapping[str, Any]) -> list[Variant]:
        """The variants that `settings` name: in a slot, or through another variant's option."""
        found: list[Variant] = []

        def visit(option: Option, wrappers: tuple[Variant, ...]) -> None:
            name = settings.get(option.key, option.default)
            if option.slot is None or name is None:
                return
            variant = self.get(option.slot, name)
            if variant in wrappers:
                raise GptlabError(f"{flag(option.key)} {name} would put {name} inside itself.")
            if variant not in found:
                found.append(variant)
            for inner in options_for(variant):
                visit(inner, (*wrappers, variant))

        for option in CORE_OPTIONS.values():
            visit(option, ())
        return found
