"""Several residual streams (Zhu et al., arXiv 2409.19606, the static form): `--block hyper`."""

import torch
from torch import nn

from gptlab import Block, Variant, hookimpl

STREAMS = 4


class HyperConnections(Block):
    """H = H M + branch(norm(H r)) wᵀ, where H has a column for each stream. It starts as GPT-2."""

    def __init__(self, spec):
        super().__init__(spec)
        self.read, self.write, self.mix = (nn.ParameterDict() for _ in range(3))
        for index, name in enumerate(["attn", "ffn"], start=2 * spec.layer):
            self.read[name] = torch.eye(STREAMS)[index % STREAMS].clone()
            self.write[name] = torch.ones(STREAMS)
            self.mix[name] = torch.eye(STREAMS).flatten()  # a vector, so that it does not decay

    def expand_stream(self, x):
        return x[..., None].expand(*x.shape, STREAMS)

    def join(self, x, norm, branch):
        y = branch(norm((x * self.read[branch.name]).sum(-1)))
        mixed = (x[..., None] * self.mix[branch.name].view(STREAMS, STREAMS)).sum(-2)
        return mixed + y[..., None] * self.write[branch.name]

    def reduce_stream(self, x):
        return x.mean(-1)


@hookimpl
def gptlab_variants():
    return [Variant("block", "hyper", HyperConnections)]
