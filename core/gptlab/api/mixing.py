"""What a run says about its --mix before it trains."""

from typing import NamedTuple

from gptlab.data.sampled_batches import path_names
from gptlab.support.errors import short_list
from gptlab.training.prepared import PreparedRun


class TextUse(NamedTuple):
    """How much a run trains on one --data path."""

    name: str
    share: float
    epochs: float


def _text_uses(run: PreparedRun) -> list[TextUse]:
    """Return how much the run takes from each --data path, or nothing if it does not mix them."""
    texts = run.batches.tokens_by_text()
    total = sum(taken for *_, taken in texts)
    return [TextUse(name, taken / total, taken / size) for name, size, taken in texts]


def most_repeated_text(run: PreparedRun) -> TextUse:
    """Return the --data path that the run's mix reads most often. Without one, it has 0 epochs."""
    return max(_text_uses(run), key=lambda use: use.epochs, default=TextUse("", 0, 0))


def describe_mix(run: PreparedRun) -> str | None:
    """Return each path's share of the run, and where it is validated, if the run mixes them."""
    uses = [f"{use.name} {use.share:.0%} ({use.epochs:.2g} epochs)" for use in _text_uses(run)]
    if not uses:
        return None
    sizes = zip(path_names(run.config), run.corpus.tokens_by_path["val"], strict=True)
    paths = short_list(name for name, size in sizes if size)
    validation = f" Whatever the mix, the validation text is from {paths}." if paths else ""
    return f"Mix: {short_list(uses, 8)}.{validation}"
