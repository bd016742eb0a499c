"""A curriculum for attention's span (Zhu et al., arXiv 2503.15450): `--attn span-ramp`."""

from dataclasses import dataclass

from gptlab import Modifier, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    end: float = option(0.6, "The fraction of the run at which the span is whole.", above=0)


class SpanRamp(Modifier):
    """A query sees 2 keys at first, and then more, up to the whole context."""

    def __init__(self, spec, options):
        super().__init__(spec)
        self.length, self.end = spec.context, options.end

    def on_mask(self, queries, keys, context):
        span = 2 + self.length * context.step / (self.end * context.steps)
        return keys > queries[:, None] - span


@hookimpl
def gptlab_variants():
    return [Variant("attn", "span-ramp", SpanRamp, Options)]
