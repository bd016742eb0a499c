"""The baseline with rotary positions."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("rope", pos="rope")
