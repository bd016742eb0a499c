"""Xavier's initial weights: `--init xavier`."""

from torch import nn

from gptlab import Init, Variant, hookimpl


class Xavier(Init):
    """Variance 2 / (inputs + outputs) in linear layers. Embeddings keep GPT-2's."""

    def fill(self, weight):
        if weight.role == "table":
            super().fill(weight)
        else:
            nn.init.xavier_normal_(weight.values)


@hookimpl
def gptlab_variants():
    return [Variant("init", "xavier", Xavier)]
