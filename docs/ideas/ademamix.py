"""Adam with a slow momentum too (Pagliardini et al., arXiv 2409.03137): `--optimizer ademamix`."""

from math import log2

import torch

from gptlab import Variant, hookimpl

ALPHA = 5
EXTRA_HALF_LIFE = 0.03  # of the run. A memory as long as the run makes it unstable.


class AdEMAMix(torch.optim.Optimizer):
    """W −= lr · (m̂ + α m_slow) / √v̂, where α and the slow half-life grow over the whole run."""

    def __init__(self, spec):
        decayed = {"params": [*spec.matrices, *spec.tables], "weight_decay": spec.weight_decay}
        super().__init__([decayed, {"params": spec.vectors, "weight_decay": 0.0}], {"lr": spec.lr})
        self.betas, self.steps = spec.betas, spec.steps

    @torch.no_grad()
    def step(self, closure=None):
        fast, second = self.betas
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state.update(step=0, **{key: torch.zeros_like(weight) for key in "msv"})
                state["step"] = step = state["step"] + 1  # Adam's own, for its bias correction
                slow = 0.5 ** (1 / (EXTRA_HALF_LIFE * step - 1 / log2(fast)))
                m = state["m"].lerp_(weight.grad, 1 - fast) / (1 - fast**step)
                m += ALPHA * step / self.steps * state["s"].lerp_(weight.grad, 1 - slow)
                v = state["v"].lerp_(weight.grad.square(), 1 - second) / (1 - second**step)
                weight -= group["lr"] * (m / (v.sqrt() + 1e-8) + group["weight_decay"] * weight)


@hookimpl
def gptlab_variants():
    return [Variant("optimizer", "ademamix", AdEMAMix)]
