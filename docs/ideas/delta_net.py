"""Gated DeltaNet (Yang et al., arXiv 2412.06464), a token at a time: `--attn delta-net@0-2%4`."""

import torch
import torch.nn.functional as F

from gptlab import Attention, GptlabError, Variant, hookimpl


class DeltaNet(Attention):
    """S = a S + b kᵀ (v − a k S), and y = norm(q S), where the layer's input sets a and b."""

    def __init__(self, spec):
        super().__init__(spec)
        self.gates = torch.nn.Linear(spec.width, 2 * spec.heads)

    def remember_and_attend(self, q, k, v, context):
        if context.position.bias(context.positions, context.positions) is not None:
            raise GptlabError("A recurrent attention has no scores to add a bias or a mask to.")
        keep, write = self.gates(context.layer_input).float().mT[..., None, None].chunk(2, dim=1)
        q, k = (F.normalize(F.silu(each.float()), dim=-1)[..., None, :] for each in (q, k))
        state, outputs = context.state(self), []
        memory = state.get("memory", q.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1]))
        for t in range(v.shape[2]):
            memory = memory * (keep[:, :, t] + 3).sigmoid()  # 0.95 at first
            error = v[:, :, t, None] - k[:, :, t] @ memory
            memory = memory + write[:, :, t].sigmoid() * k[:, :, t].mT * error
            outputs.append(q[:, :, t] @ memory)
        state["memory"] = memory
        return F.rms_norm(torch.cat(outputs, dim=2), v.shape[-1:], eps=1e-6)

    def own_flops(self, context):
        return 4 * self.spec.width * self.spec.head_size


@hookimpl
def gptlab_variants():
    return [Variant("attn", "delta-net", DeltaNet)]
