"""--init-from puts each trained tensor where it stood."""

import pytest
import torch
from torch import nn

import gptlab
from gptlab import Extras, Variant


class Sandwich(gptlab.Block):
    """Its extra norm is registered between the usual two."""

    def __init__(self, spec):
        super().__init__(spec)
        later = {name: self._modules.pop(name) for name in ("ffn_norm", "ffn")}
        self.extra = spec.build("norm")
        self._modules.update(later)


class Renamed(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.norms = nn.ModuleList(spec.build("norm") for _ in range(2))
        self.mix, self.mlp = spec.build("attn"), spec.build("ffn")

    def forward(self, x, context):
        x = x + Extras().take(self.mix(self.norms[0](x), context))
        return x + self.mlp(self.norms[1](x))


class Counts(gptlab.FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.seen = nn.Buffer(torch.zeros(()))

    def activate(self, hidden):
        self.seen += self.training
        return super().activate(hidden)


class Wraps(nn.Module):
    """Its own layer has the name and the shape of one in the variant that it wraps."""

    def __init__(self, spec):
        super().__init__()
        self.up = nn.Linear(spec.width, 4 * spec.width)
        self.inner = spec.build("ffn", "counts")

    def forward(self, x):
        return self.inner(x)


PLUGINS = [Variant("block", "sandwich", Sandwich), Variant("block", "renamed", Renamed)]
PLUGINS += [Variant("ffn", "counts", Counts), Variant("ffn", "wraps", Wraps)]
QK = "attn.0.q_norm.weight", "attn.0.q_norm.bias", "attn.0.k_norm.weight", "attn.0.k_norm.bias"


def fine_tune(tiny, before, after):
    first = gptlab.train(**tiny | before, lr=0.05, plugins=PLUGINS)
    still = {"init_from": first.folder, "data": tiny["data"], "steps": 1, "lr": 1e-12}
    second = gptlab.train(**still | after, plugins=PLUGINS)
    return first, second


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"qk_norm": "layernorm"}, QK),
        ({"qk_norm": "layernorm"}, {"qk_norm": None}, QK),
        ({}, {"block": "sandwich"}, ("extra.0.weight", "extra.0.bias")),
    ],
)
def test_an_added_or_dropped_norm_disturbs_no_other(before, after, named, tiny, capsys):
    first, second = (run.load().module.state_dict() for run in fine_tune(tiny, before, after))
    assert not torch.allclose(first["blocks.1.ffn_norm.weight"], torch.ones(32), atol=0.01)
    for name in first.keys() & second.keys():
        torch.testing.assert_close(second[name], first[name], msg=name)
    for name in second.keys() - first.keys():
        torch.testing.assert_close(second[name], torch.full_like(second[name], "weight" in name))
    (told,) = (line for line in capsys.readouterr().err.splitlines() if "--init-from" in line)
    assert told.partition(": ")[2] == ", ".join(f"{name} (and 1 like it)" for name in named) + "."


def test_a_block_with_its_own_names_gets_the_same_parts(tiny):
    first, second = fine_tune(tiny, {}, {"block": "renamed"})
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-5)


def test_a_wrapper_takes_nothing_from_the_variant_inside_it(tiny, capsys):
    first, second = fine_tune(tiny, {"ffn": "counts"}, {"ffn": "wraps"})
    assert second.summary["val_loss"] == pytest.approx(first.summary["val_loss"], abs=1e-5)
    assert second.load().module.blocks[0].ffn.inner.seen == 6 + 1
    assert "newly initialised: ffn.0.up.weight" in capsys.readouterr().err
