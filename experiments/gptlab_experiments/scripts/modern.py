"""The baseline with Llama's four changes."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("modern", norm="rmsnorm", ffn="swiglu", pos="rope", attn="gqa")
