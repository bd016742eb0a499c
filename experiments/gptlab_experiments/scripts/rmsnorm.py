"""The baseline with RMSNorm for LayerNorm."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("rmsnorm", norm="rmsnorm")
