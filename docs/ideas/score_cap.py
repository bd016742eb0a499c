"""A bound on attention's scores: `--attn score-cap`."""

from gptlab import Modifier, Variant, hookimpl

CAP = 5


class ScoreCap(Modifier):
    """cap · tanh(scores / cap), as in Gemma 2."""

    def on_scores(self, scores, x, context):
        return CAP * (scores / CAP).tanh()


@hookimpl
def gptlab_variants():
    return [Variant("attn", "score-cap", ScoreCap)]
