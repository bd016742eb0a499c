"""One feed-forward network for all the layers: `--ffn shared`."""

from gptlab import FeedForward, Variant, hookimpl


def shared(spec):
    """As in ALBERT, which can share the attention too."""
    return spec.shared("ffn", lambda: FeedForward(spec))


@hookimpl
def gptlab_variants():
    return [Variant("ffn", "shared", shared)]
