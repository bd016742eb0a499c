"""The baseline with grouped-query attention."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("gqa", attn="gqa")
