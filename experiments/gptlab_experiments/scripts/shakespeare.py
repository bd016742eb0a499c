"""nanoGPT's recipe for a CPU, on tiny Shakespeare."""

from gptlab import Experiment

experiment = Experiment(
    "shakespeare",
    data="tinyshakespeare",
    split="90/10/0",
    tokenizer="char",
    layers=4,
    heads=4,
    width=128,
    context=64,
    bias=False,
    stride=1,
    batch_size=12,
    lr=1e-3,
    betas=(0.9, 0.99),
    weight_decay=0.1,
    grad_clip=1.0,
    warmup=100,
    steps=2000,
)
