"""How a slot's value is spelt: `gqa+window@0-2%4` is two choices, the second for some layers."""

import functools
import math
import re
from dataclasses import dataclass

from gptlab.support.errors import GptlabError

_LAYERS = re.compile(r"(?P<first>\d{1,4})(?P<dash>-(?P<last>\d{1,4})?)?(%(?P<period>\d{1,4}))?")


@dataclass(frozen=True)
class Choice:
    name: str
    layers: str | None = None
    """What follows its @. Without one it holds everywhere, even outside the blocks."""

    def __str__(self) -> str:
        return self.name if self.layers is None else f"{self.name}@{self.layers}"

    def covers(self, layer: int | None) -> bool:
        """None stands for the parts outside the blocks."""
        if self.layers is None or layer is None:
            return self.layers is None
        found = _LAYERS.fullmatch(self.layers)
        if not found or (found["period"] and not int(found["period"])):
            raise GptlabError(
                f"{self} does not name layers. They count from 0: @2 is one, @0-2 and @1- are "
                "ranges, @1%2 is every second layer, and @0-2%4 is three of every four."
            )
        last = float(found["last"] or math.inf) if found["dash"] else int(found["first"])
        return int(found["first"]) <= (layer % int(found["period"] or layer + 1)) <= last


@functools.cache
def parse_choices(value: str) -> tuple[Choice, ...]:
    parts = ("".join(part.split()).partition("@") for part in value.split("+"))
    return tuple(Choice(name, layers if at else None) for name, at, layers in parts)


def join_choices(*choices: Choice) -> str:
    return "+".join(map(str, choices))
