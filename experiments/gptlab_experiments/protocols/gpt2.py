"""GPT-2's 124M parameters on 20 tokens each, for a cluster and some gigabytes of --data.

It names no text: docs/scale.md says where to get 2.5B tokens, and how to size the validation.
The optimizer's settings are those of GPT-3's smallest model. Brown et al., arXiv 2005.14165.
"""

from gptlab import Experiment

protocol = Experiment(
    "gpt2",
    size="gpt2",
    tokenizer="gpt2",
    tokens=2_490_000_000,
    batch_size=16,
    grad_accum=32,
    lr=6e-4,
    betas=(0.9, 0.95),
    warmup="15%",
)
