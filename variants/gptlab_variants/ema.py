"""Weight averaging: training is unchanged, but the model that is scored and saved is an average."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gptlab import OptimizerModifier, OptimizerSpec, Variant, WeightUpdate, hookimpl, option


@dataclass(frozen=True)
class Options:
    decay: float | None = option(
        None,
        "What the average keeps at each step; by default it spans the last 5% of the steps.",
        at_least=0,
        below=1,
    )


class MovingAverage(OptimizerModifier):
    """average = decay · average + (1 − decay) · W. Morales-Brotons et al., arXiv 2411.18704."""

    def __init__(self, spec: OptimizerSpec, options: Options) -> None:
        super().__init__(spec)
        # A fixed default would keep much of the untrained weights in a short run.
        self.decay = 1 - 1 / max(2, 0.05 * spec.steps) if options.decay is None else options.decay

    def on_update(self, update: WeightUpdate) -> None:
        if not update.state:
            update.state["average"] = update.weight.clone()
        update.state["average"].lerp_(update.weight, 1 - self.decay)

    def on_evaluation(self, values: Tensor, state: dict[str, Any]) -> Tensor:
        average: Tensor = state["average"]
        return average


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("optimizer", "ema", MovingAverage, Options)]
