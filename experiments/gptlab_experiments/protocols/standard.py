"""A night on a laptop: 16 times quick's compute, with twice its depth and 4 times its context."""

from gptlab_experiments.protocols.quick import protocol as quick

protocol = quick.but(
    "standard", layers=4, heads=6, width=96, context=64, tokens=1_600_000, batch_size=32, lr=0.008
)
