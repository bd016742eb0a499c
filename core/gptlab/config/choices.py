"""Parsing a slot's value: `gqa+window@0-2%4` is two choices, the second for some layers only."""

import functools
import math
import re
from dataclasses import dataclass

from gptlab.support.errors import GptlabError

_LAYERS = re.compile(r"(?P<first>\d{1,4})(?P<dash>-(?P<last>\d{1,4})?)?(%(?P<period>\d{1,4}))?")


@dataclass(frozen=True)
class Choice:
    """A variant's name, and the layers that it applies to."""

    name: str
    layers: str | None = None
    """The text after the @. If None, the choice applies everywhere, even outside the blocks."""

    def __str__(self) -> str:
        return self.name if self.layers is None else f"{self.name}@{self.layers}"

    def covers(self, layer: int | None) -> bool:
        """Return whether this choice applies to `layer`, where None means outside the blocks."""
        if self.layers is None:
            return True
        if layer is None:
            return False
        match = _LAYERS.fullmatch(self.layers)
        if not match or (match["period"] and int(match["period"]) == 0):
            raise GptlabError(
                f"{self} does not name layers. They count from 0: @2 is one layer, @0-2 and @1- "
                "are ranges, @1%2 is every second layer, and @0-2%4 is three of every four."
            )
        first = int(match["first"])
        last = float(match["last"] or math.inf) if match["dash"] else first
        index = layer % int(match["period"]) if match["period"] else layer
        return first <= index <= last


@functools.cache
def parse_choices(value: str) -> tuple[Choice, ...]:
    """Split a slot's value, such as `gqa+window@0-2`, into its choices."""
    parts = ("".join(part.split()).partition("@") for part in value.split("+"))
    return tuple(Choice(name, layers if at else None) for name, at, layers in parts)


def join_choices(*choices: Choice) -> str:
    """Format choices as a slot's value, such as `gqa+window@0-2`."""
    return "+".join(map(str, choices))
