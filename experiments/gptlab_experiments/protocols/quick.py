"""A verdict in minutes on a laptop: a narrow GPT-2, trained so that seeds agree.

Seeds differ most in how soon attention learns to find the tokens just before, so the recipe makes
that easy: a short context, and Muon. Twice the learning rate gives a lower loss, but agrees less
with published effects. docs/scale.md has the measurements.
"""

from gptlab import Experiment

protocol = Experiment(
    "quick",
    layers=2,
    heads=4,
    width=64,
    context=16,
    tokenizer="bpe",
    vocab_size=512,
    tokens=400_000,
    batch_size=64,
    optimizer="muon",
    muon_momentum=0.85,
    schedule="wsd",
    wsd_decay=0.7,
    lr=0.01,
    min_lr=0,
    warmup="5%",
    eval_tokens=2**17,  # the whole of a default validation split
    precision="fastest",
)
