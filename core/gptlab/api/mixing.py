"""What a run checks and says about its --sampler and its --mix before it trains."""

from typing import NamedTuple

from gptlab.data.sampled_batches import SampledBatches
from gptlab.support.errors import short_list
from gptlab.training.progress import PreparedRun


class TextUse(NamedTuple):
    """How much a run trains on one --data path."""

    name: str
    share: float
    epochs: float


def check_sampler(run: PreparedRun) -> None:
    """Raise if the run's sampler gives batches that cannot be counted or repeated."""
    if isinstance(run.batches, SampledBatches):
        run.batches.check_sampler()


def _text_uses(run: PreparedRun) -> list[TextUse]:
    """Return how much the run takes from each --data path, or nothing if it does not mix them."""
    texts = run.batches.tokens_by_text() if isinstance(run.batches, SampledBatches) else []
    total = sum(taken for *_, taken in texts)
    return [TextUse(name, taken / total, taken / size) for name, size, taken in texts]


def most_repeated_text(run: PreparedRun) -> TextUse:
    """Return the --data path that the run's mix reads most often. Without one, it has 0 epochs."""
    return max(_text_uses(run), key=lambda use: use.epochs, default=TextUse("", 0, 0))


def describe_mix(run: PreparedRun) -> str | None:
    """Return each path's share of the run, and where it is validated, if the run mixes them."""
    uses = [f"{use.name} {use.share:.0%} ({use.epochs:.2g} epochs)" for use in _text_uses(run)]
    if not (uses and isinstance(run.batches, SampledBatches)):
        return None
    paths = short_list(run.batches.validation_paths())
    validation = f" Whatever the mix, the validation text is from {paths}." if paths else ""
    return f"Mix: {short_list(uses, 8)}.{validation}"
