"""Learning from a run with the same vocabulary: `--loss distill --distill-teacher RUN`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from gptlab import GptlabError, Modifier, Variant, hookimpl, load, option


@dataclass(frozen=True)
class Options:
    teacher: str | None = option(None, "The teacher's run. It reads longer sequences in pieces.")
    weight: float = option(1.0, "Weight of the divergence from the teacher.", at_least=0)


class Distill(Modifier):
    """loss + weight · KL(teacher ‖ student). Hinton et al., arXiv 1503.02531."""

    head_passes = 1

    def __init__(self, spec, options):
        super().__init__(spec)
        if not options.teacher:
            raise GptlabError("--loss distill needs --distill-teacher RUN.")
        self.teacher = load(options.teacher, device="cpu").module.requires_grad_(False)
        self.weight = options.weight

    def on_prediction(self, prediction):
        pieces = prediction.context.ids.split(self.teacher.spec.context, dim=1)
        theirs = torch.cat([*map(self.teacher.eval().logits, pieces)], 1).float().log_softmax(-1)
        ours = prediction.logits(prediction.hidden).float().log_softmax(-1)
        divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        return {"distill/kl": self.weight * divergence.mean()}


@hookimpl
def gptlab_variants():
    return [Variant("loss", "distill", Distill, Options)]
