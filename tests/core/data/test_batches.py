import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptlab.config.resolve import resolve
from gptlab.data.batches import Batch, BatchOrder, eval_batches, read_batch, shard
from gptlab.data.corpus import Tokens
from gptlab.plugins import load_registry

REGISTRY = load_registry()
seeded = settings(derandomize=True, deadline=None, database=None)
small = st.integers(1, 9)


def plan(tokens, /, **settings):
    return BatchOrder.plan(resolve([settings], REGISTRY), tokens)


@seeded
@given(st.integers(10, 5000), small, small, small, small, small, small)
def test_each_sequence_once_an_epoch_at_any_world_size(
    tokens, context, stride, batch, accum, world, seed
):
    shape = {"context": context, "stride": stride, "batch_size": batch, "grad_accum": accum}
    sampler = plan(tokens, epochs=2, seed=seed, **shape)
    expected = list(range(0, tokens - context, stride))
    steps = math.ceil(math.ceil(len(expected) / batch) / accum)
    assert sampler.steps == 2 * steps
    for first in (1, steps + 1):
        seen = [
            start
            for step in range(first, first + steps)
            for rank in range(world)
            for start in shard(sampler.starts(step), rank, world)
        ]
        assert sorted(seen) == expected


def test_a_budget_in_steps_has_only_whole_steps():
    sampler = plan(11, context=1, batch_size=4, steps=5)
    seen = [start for step in range(1, 6) for start in sampler.starts(step)]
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
    batches = list(eval_batches(Tokens(np.array_split(ids, 3)), length, context, batch, 999))
    assert torch.cat([b.targets.flatten() for b in batches]).tolist() == ids.tolist()
    assert torch.cat([b.inputs.flatten() for b in batches]).tolist() == [999, *ids[:-1]]
    assert all(len(b.inputs) <= batch and b.inputs.shape[1] <= context for b in batches)


@pytest.mark.parametrize("sequences", [1, 3])
def test_editing_a_batchs_inputs_leaves_its_targets_alone(sequences):
    tokens = Tokens([np.arange(100)])
    batches = [read_batch(tokens, range(sequences), 8), *eval_batches(tokens, 20, 8, sequences, 0)]
    for batch in batches:
        targets = batch.targets.clone()
        batch.inputs.zero_()
        assert torch.equal(batch.targets, targets)


def test_a_batch_splits_with_its_mask():
    mask = torch.tensor([[True, False], [False, False], [True, True]])
    batch = Batch.from_sequences(torch.arange(9).view(3, 3))._replace(mask=mask)
    assert [part.target_count for part in batch.split(2)] == [1, 2]
    assert batch.split(2)[1].targets.tolist() == [[7, 8]]
