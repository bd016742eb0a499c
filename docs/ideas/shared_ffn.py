"""One feed-forward network for all the layers: `--ffn shared`."""

from gptlab import FeedForward, Variant, hookimpl


def shared(spec):
    """Return the same feed-forward network for every layer, as in ALBERT."""
    return spec.shared("ffn", lambda: FeedForward(spec))


@hookimpl
def gptlab_variants():
    return [Variant("ffn", "shared", shared)]
