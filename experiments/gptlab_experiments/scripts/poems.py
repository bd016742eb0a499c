"""A character model for short poems, such as Chinese verse. Needs --data."""

from gptlab import Experiment

experiment = Experiment(
    "poems",
    data=None,
    tokenizer="char",
    layers=4,
    heads=4,
    width=128,
    context=128,
    batch_size=16,
    lr=3e-3,
    steps=1000,
)
