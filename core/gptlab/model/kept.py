"""The weights that a plugin has frozen or loaded, which the run's init must leave alone.

There are many ways to load a weight, so none is looked for. The model is built from two seeds
instead, and a value that comes out the same both times was not drawn at random.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gptlab.model.init import takes_init
from gptlab.model.layers import Embedding, Head
from gptlab.model.roles import ParameterSlice, SliceKey, parameter_slices


class Kept(NamedTuple):
    """A parameter that is frozen or loaded, in whole or in part."""

    mask: Tensor | None
    """Which of its values are kept, or None if all are."""
    checksum: str | None
    """A summary of its loaded values, or None if it is frozen but random."""


@contextmanager
def other_random_numbers() -> Iterator[None]:
    """Give a build other random numbers, also outside builders and after `torch.manual_seed`."""
    manual_seed = torch.manual_seed
    vars(torch)["manual_seed"] = lambda seed: manual_seed(int(seed) ^ 1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)
            yield
    finally:
        vars(torch)["manual_seed"] = manual_seed


def find_kept(
    model: nn.Module, other_build: nn.Module, builtins: Collection[str]
) -> dict[SliceKey, Kept]:
    """Return the frozen and the loaded parameters of a model that has not been initialised.

    `other_build` is the same model from other random numbers. `builtins` are the flags of gptlab's
    own variants, such as `--ffn gelu`.
    """
    others = {piece.key: piece.values for piece in parameter_slices(other_build)}
    kept = {}
    for piece in parameter_slices(model):
        if not (takes_init(piece) or (piece.is_frozen and piece.is_standard)):
            continue
        # gptlab's own layers count on the run's init, even if a plugin then freezes them.
        is_ours = piece.role.variant in builtins or isinstance(piece.module, Embedding | Head)
        keeps_all = piece.is_frozen and not is_ours
        loaded = _loaded_values(piece, others.get(piece.key))
        if loaded is not None:
            mask = None if keeps_all or loaded.all() else loaded
            kept[piece.key] = Kept(mask, _checksum(piece.values * loaded))
        elif keeps_all:
            kept[piece.key] = Kept(None, None)
    return kept


def _loaded_values(piece: ParameterSlice, other: Tensor | None) -> Tensor | None:
    """Return a mask of the values that both builds have, or None if those are zeros or chance."""
    if other is None or other.shape != piece.values.shape:
        return None
    same, size = piece.values == other, other.numel()
    count = int((same & (other != 0)).sum())
    return same if count and (same.all() or count > 4 + size / 1e6) else None


def _checksum(values: Tensor) -> str:
    """Return a few digits that change with the values or their order, but not with rounding."""
    # A table that is computed may differ in its last bits on a cluster's nodes.
    return f"{values.flatten().double() @ torch.arange(values.numel()).double().cos():.4g}"
