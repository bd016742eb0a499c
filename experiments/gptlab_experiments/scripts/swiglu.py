"""The baseline with a SwiGLU feed-forward network."""

from gptlab_experiments.scripts.baseline import experiment as baseline

experiment = baseline.but("swiglu", ffn="swiglu")
