"""The baseline with a mixture of experts."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("moe", ffn="moe")
