"""`shakespeare`'s loss in a fraction of its time, with the same tokenizer, split and context."""

from gptlab_experiments.scripts.shakespeare import experiment as shakespeare

experiment = shakespeare.but(
    "speedrun",
    layers=2,
    heads=2,
    width=64,
    pos="rope",
    ffn="relu2",
    qk_norm="layernorm",
    tie_embeddings=False,
    optimizer="muon",
    muon_momentum=0.8,
    muon_lr_scale=0.5,
    schedule="wsd",
    wsd_decay=0.7,
    batch_size=24,
    lr=2e-2,
    min_lr=0,
    warmup=5,
    steps=250,
)
