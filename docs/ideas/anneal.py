"""Ending on the best text: `--sampler anneal --data web/ --data books/`."""

from dataclasses import dataclass

from gptlab import Sampler, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    start: float = option(0.8, "The fraction of the run before the switch.", at_least=0, below=1)


class Anneal(Sampler):
    """The run's own mix, and then only the last --data path."""

    def __init__(self, spec, options):
        super().__init__(spec)
        self.start = options.start * spec.steps

    def mix(self, step):
        if step <= self.start:
            return self.spec.mix or [len(text) for text in self.spec.texts]
        return [0] * (len(self.spec.texts) - 1) + [1]


@hookimpl
def gptlab_variants():
    return [Variant("sampler", "anneal", Anneal, Options)]
