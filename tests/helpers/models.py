"""Small models with weights that make bugs visible."""

import torch

from gptlab.config.resolve import resolve
from gptlab.model.build import build_model

VOCABULARY = 50
SHAPE = {"layers": 2, "heads": 6, "width": 48, "context": 16}
LLAMA = {"norm": "rmsnorm", "ffn": "swiglu", "pos": "rope"}
MIXTRAL = LLAMA | {"ffn": "moe", "moe_ffn": "swiglu", "bias": False}


def fresh(registry, vocabulary=VOCABULARY, **settings):
    return build_model(resolve([SHAPE | settings], registry), vocabulary)


def scrambled(registry, vocabulary=VOCABULARY, **settings):
    model = fresh(registry, vocabulary, **settings)
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.detach().add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def ids(rows=3, length=16, seed=2):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
