"""Each matrix as a product of two thin ones: `--linear low-rank`."""

from dataclasses import dataclass

from torch import nn

from gptlab import Variant, declare, hookimpl, option


@dataclass(frozen=True)
class Options:
    fraction: float = option(0.25, "The rank, as a fraction of the width.", above=0, at_most=1)


def low_rank(spec, options):
    """y = B A x + b. A starts so that B A has the variance that the init gives B."""
    rank = max(1, round(options.fraction * spec.width))
    a = declare(nn.Linear(spec.inputs, rank, bias=False), keep_init=True)
    nn.init.normal_(a.weight, std=rank**-0.5)
    b = declare(nn.Linear(rank, spec.outputs, bias=spec.bias), writes_residual=spec.writes_residual)
    return nn.Sequential(a, b)


@hookimpl
def gptlab_variants():
    return [Variant("linear", "low-rank", low_rank, Options)]
