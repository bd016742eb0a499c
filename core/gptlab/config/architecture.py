"""What gptlab must know about one of transformers' models, to import it and to export it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

Settings = Mapping[str, Any]
Stored = Mapping[str, Any]
"""The content of a Hugging Face config.json."""


class Architecture(Protocol):
    """One of transformers' models, described in terms of gptlab's variants."""

    name: str
    model_type: str
    prefix: str
    """What the names of its modules begin with, unless it was saved without its head."""
    variants: Mapping[str, Sequence[Any]]
    """The values that some settings must have. The other slots must have GPT-2's variants."""
    config_keys: Mapping[str, str]
    """Each setting's key in config.json."""
    defaults: Stored
    """What transformers assumes for the keys that config.json lacks."""
    fixed: Mapping[str, Sequence[Any]]
    """The values that some keys of config.json must have. An export gets the first."""

    def read_config(self, stored: Stored) -> dict[str, Any]:
        """Return the settings that the tables above do not give. Raise if none would do."""

    def write_config(self, settings: Settings, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the keys of config.json that the tables above do not give."""

    def mismatches(self, settings: Settings) -> list[str]:
        """Return a phrase for each reason, besides `variants`, why it cannot have `settings`."""

    def module_names(self, settings: Settings) -> dict[str, list[str]]:
        """Map each of gptlab's modules but the head to those whose rows it holds, in order."""

    def has_bias(self, stored: Stored, module: str) -> bool:
        """Return whether transformers gives its `module` a bias."""

    def to_stored(self, module: str, tensor: Tensor) -> Tensor:
        """Return a parameter of its `module` in the layout in which transformers stores it."""

    def from_stored(self, module: str, tensor: Tensor) -> Tensor:
        """Return a stored parameter of its `module` in gptlab's layout."""
