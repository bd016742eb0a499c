"""A 98M-parameter model for a few million tokens of your own prose. Needs --data."""

from gptlab import Experiment

experiment = Experiment(
    "diary",
    data=None,
    split="70/20/10",
    tokenizer="cl100k_base",
    layers=12,
    heads=12,
    width=384,
    context=256,
    qkv_bias=False,
    tie_embeddings=False,
    dropout=0.1,
    batch_size=8,
    grad_accum=2,
    lr=3e-4,
    betas=(0.9, 0.99),
    weight_decay=0.1,
    warmup="2%",
    epochs=10,
)
