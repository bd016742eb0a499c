import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptlab.config.resolve import resolve
from gptlab.data.batches import BatchSampler, scoring_batches, share_of
from gptlab.data.corpus import Tokens
from gptlab.plugins import load_registry

REGISTRY = load_registry()
seeded = settings(derandomize=True, deadline=None, database=None)
small = st.integers(1, 9)


def plan(tokens, /, **settings):
    return BatchSampler.plan(resolve([settings], REGISTRY), tokens)


@seeded
@given(st.integers(10, 5000), small, small, small, small, small, small)
def test_each_window_once_an_epoch_at_any_world_size(
    tokens, context, stride, batch, accum, world, seed
):
    shape = {"context": context, "stride": stride, "batch_size": batch, "grad_accum": accum}
    windows = plan(tokens, epochs=2, seed=seed, **shape)
    expected = list(range(0, tokens - context, stride))
    updates = math.ceil(math.ceil(len(expected) / batch) / accum)
    assert windows.steps == 2 * updates
    for first in (1, updates + 1):
        seen = [
            start
            for step in range(first, first + updates)
            for rank in range(world)
            for start in share_of(windows.starts(step), rank, world)
        ]
        assert sorted(seen) == expected


def test_a_budget_in_steps_has_only_whole_updates():
    windows = plan(11, context=1, batch_size=4, steps=5)
    seen = [start for step in range(1, 6) for start in windows.starts(step)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]
    assert plan(999, context=10, batch_size=4, tokens="0.1k").steps == 3


def test_order_depends_on_the_seed_and_not_on_the_batch_layout():
    def first(**settings):
        return plan(10**12, stride=1, **settings).starts(1)

    assert first(batch_size=8) == first(batch_size=4, grad_accum=2) != first(batch_size=8, seed=1)
    starts = np.array(first(batch_size=4000)) / 10**12
    assert np.histogram(starts, 4, (0, 1))[0].min() > 900
    assert abs(np.corrcoef(starts[1:], starts[:-1])[0, 1]) < 0.05


@seeded
@given(st.integers(1, 200), small, small)
def test_scoring_predicts_every_token_once(length, context, batch):
    ids = np.arange(length)
    batches = list(scoring_batches(Tokens(np.array_split(ids, 3)), length, context, batch, 999))
    assert torch.cat([b[:, 1:].flatten() for b in batches]).tolist() == ids.tolist()
    assert torch.cat([b[:, :-1].flatten() for b in batches]).tolist() == [999, *ids[:-1]]
    assert all(len(b) <= batch and b.shape[1] <= context + 1 for b in batches)
