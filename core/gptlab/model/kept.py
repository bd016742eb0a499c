"""The weights that a plugin has frozen or loaded, which the run's init must leave alone.

There are many ways to load a weight, so none is looked for. The model is built from two seeds
instead, and a weight that comes out the same both times was not drawn at random.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from gptlab.model.init import takes_init
from gptlab.model.layers import Embedding, Head
from gptlab.model.roles import ParameterSlice, SliceKey, parameter_slices

RowSums = dict[SliceKey, Tensor]
KeptWeights = dict[SliceKey, float | None]
"""Each kept parameter, with the sum of its loaded values, or None if it is frozen but random."""


def row_sums(model: nn.Module) -> RowSums:
    """Return a small summary of each parameter, by which two builds of a model can be compared."""
    return {piece.key: _row_sums(piece) for piece in parameter_slices(model)}


def _row_sums(piece: ParameterSlice) -> Tensor:
    """Return the sum of the absolute values in each row of a matrix, or in a whole vector."""
    rows: Tensor = torch.atleast_2d(piece.values).flatten(1)
    return rows.abs().sum(1, dtype=torch.float64)


def find_kept(model: nn.Module, at_other_seed: RowSums, builtins: Collection[str]) -> KeptWeights:
    """Return the frozen and the loaded parameters of a model that has not been initialised.

    `at_other_seed` summarises another build of it. `builtins` are the flags of gptlab's own
    variants, such as `--ffn gelu`.
    """
    kept: KeptWeights = {}
    for piece in parameter_slices(model):
        if not (takes_init(piece) or (piece.is_frozen and piece.is_standard)):
            continue
        sums, other = _row_sums(piece), at_other_seed.get(piece.key)
        # One row is enough, as in an embedding that has pretrained vectors for only some tokens.
        loaded = sums[sums == other].sum() if other is not None and len(other) == len(sums) else 0
        # gptlab's own layers count on the run's init, even if a plugin then freezes them.
        is_ours = piece.role.variant in builtins or isinstance(piece.module, Embedding | Head)
        if loaded:
            kept[piece.key] = float(loaded)
        elif piece.is_frozen and not is_ours:
            kept[piece.key] = None
    return kept
