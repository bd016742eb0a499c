"""Multi-token prediction: in training, each state also predicts the tokens after the next."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gptlab import GptlabError, Modifier, Prediction, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    tokens: int = option(1, "Further tokens to predict, beyond the next.", above=0, at_most=64)
    weight: float = option(0.3, "The further tokens' weight in the training loss.", at_least=0)


class MultiToken(Modifier):
    """loss + weight · mean over k of CE(head(h + W_k h), the target k further on).

    After Gloeckle et al., arXiv 2404.19737, with a linear layer in place of each of their blocks.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        if options.tokens >= spec.context:
            raise GptlabError(
                f"--mtp-tokens {options.tokens} must be below --context {spec.context}."
            )
        self.weight, further = options.weight, range(1, options.tokens + 1)
        self.ahead = nn.ModuleList(nn.Linear(spec.width, spec.width, bias=False) for _ in further)
        self.head_passes = sum(1 - k / spec.context for k in further)

    def on_prediction(self, prediction: Prediction) -> dict[str, Tensor]:
        hidden, targets = prediction.hidden, prediction.targets
        losses = [
            prediction.cross_entropy((hidden + ahead(hidden))[:, :-k], targets[:, k:])
            for k, ahead in enumerate(self.ahead, start=1)
        ]
        return {"mtp/loss": self.weight * torch.stack(losses).mean()}


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("loss", "mtp", MultiToken, Options)]
