"""The scorecard's rows. A model gathered and graded them, and docs/scale.md has the sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The models that the sources changed, as near as gptlab's variants come. They name every part that
# a row changes, so that a protocol with other parts still measures the published contrast.
_GPT2 = {"embed": "plain", "pos": "learned", "stack": "sequential", "block": "prenorm"}
_GPT2 |= {"norm": "layernorm", "attn": "mha", "ffn": "gelu"}
_GPT2 |= {"lm_head": "linear", "loss": "cross-entropy"}
_LLAMA = _GPT2 | {"norm": "rmsnorm", "ffn": "swiglu", "pos": "rope", "bias": False}
_SPEEDRUN = _LLAMA | {"ffn": "relu2", "qk_norm": "rmsnorm", "init": "zero-out"}
CONTROLS: dict[str, Mapping[str, Any]] = {
    "gpt2": _GPT2,
    "gpt2-rmsnorm": _GPT2 | {"norm": "rmsnorm"},
    "gpt2-rope": _GPT2 | {"pos": "rope"},
    "llama": _LLAMA,
    "llama-adamw": _LLAMA | {"optimizer": "adamw"},
    "llama-muon": _LLAMA | {"optimizer": "muon", "schedule": "wsd"},
    "llama-momentum": _LLAMA | {"optimizer": "muon", "muon_momentum": 0.95},
    "speedrun": _SPEEDRUN | {"tie_embeddings": False},
}
DEFAULTS: dict[str, Mapping[str, Any]] = {"llama-muon": {"wsd_decay": 0.8}}
"""The settings that a control has unless the protocol sets them, by the control's name."""


@dataclass(frozen=True)
class Row:
    """A change, with its published effect at 100M parameters or more."""

    grade: Literal["A", "B"]
    """A has sources or sizes that agree, and B has one source or a caveat."""
    published: float
    """The Δ in nats per token. Where the sources give several, it is their mean."""
    control: str
    change: Mapping[str, Any] = field(default_factory=dict)
    factors: Mapping[str, int] = field(default_factory=dict)
    """The settings that it multiplies, whatever value a protocol gives them."""


SEARCHED = {
    "rope": Row("A", -0.050, "gpt2", {"pos": "rope"}),
    "alibi": Row("B", -0.060, "gpt2", {"pos": "alibi"}),
    "no-positions": Row("B", 0.005, "gpt2", {"pos": "none"}),
    "swiglu": Row("A", -0.017, "gpt2", {"ffn": "swiglu"}),
    "relu2": Row("A", -0.022, "gpt2", {"ffn": "relu2"}),
    "relu": Row("B", 0.013, "gpt2", {"ffn": "relu"}),
    "parallel": Row("A", 0.044, "gpt2", {"block": "parallel"}),
    "dyt": Row("A", 0.030, "gpt2", {"norm": "dyt"}),
    "label-smoothing": Row("B", 0.040, "gpt2", {"loss": "label-smoothing"}),
    "x0-shortcut": Row("A", -0.008, "gpt2", {"block": "x0-shortcut"}),
    "sandwich-norm": Row("B", 0.022, "gpt2-rmsnorm", {"block": "sandwich"}),
    "qk-norm": Row("A", 0.002, "gpt2-rope", {"qk_norm": "rmsnorm"}),
    "moe": Row("A", -0.179, "llama", {"ffn": "moe", "moe_ffn": "swiglu"}),
    "linear-attention": Row("B", 0.45, "llama", {"attn": "linear"}),
    "one-kv-head": Row("A", 0.029, "llama", {"attn": "gqa", "gqa_kv_heads": 1}),
    "key-offset": Row("A", -0.019, "llama", {"pos": "half-rope", "attn": "key-offset"}),
    "geglu": Row("A", 0.0, "llama", {"ffn": "geglu"}),
    "zloss": Row("B", 0.0, "llama", {"loss": "zloss"}),
    "high-lr": Row("A", 0.064, "llama-muon", factors={"lr": 4}),
    "no-clipping": Row("A", 0.002, "llama-adamw", {"grad_clip": 0}),
    "no-weight-decay": Row("B", 0.027, "llama-adamw", {"weight_decay": 0}),
    "double-batch": Row("B", 0.050, "llama-adamw", factors={"batch_size": 2}),
    "value-residual": Row("B", -0.021, "speedrun", {"attn": "value-residual"}),
    "softcap": Row("A", -0.005, "speedrun", {"lm_head": "softcap"}),
    "bigram": Row("B", -0.009, "speedrun", {"embed": "bigram"}),
    "smear": Row("B", -0.001, "speedrun", {"embed": "smear"}),
}
"""The rows on which `proxy` and the error model were chosen."""

HELD_OUT = {
    "dropout": Row("A", 0.050, "gpt2", {"dropout": 0.1}),
    "attention-residuals": Row("A", -0.025, "gpt2", {"block": "attention-residuals"}),
    "sigmoid-gate": Row("B", 0.033, "llama", {"ffn": "sigmoid-gate"}),
    "document-mask": Row("B", -0.001, "llama", {"attn": "document"}),
    "short-decay": Row("A", 0.050, "llama-muon", {"wsd_decay": 0.2}),
    "low-momentum": Row("A", 0.036, "llama-momentum", {"muon_momentum": 0.8}),
    "muon": Row("A", -0.065, "llama-adamw", {"optimizer": "muon"}),
    "soap": Row("A", -0.056, "llama-adamw", {"optimizer": "soap"}),
    "nesterov": Row("B", -0.007, "llama-adamw", {"optimizer": "nesterov"}),
    "sgd": Row("A", 0.55, "llama-adamw", {"optimizer": "sgd"}),
    "low-beta2": Row("A", 0.016, "llama-adamw", {"betas": (0.8, 0.9)}),
    "looped": Row("B", 0.030, "speedrun", {"stack": "looped"}),
    "value-embeddings": Row("B", -0.034, "speedrun", {"attn": "value-embeddings"}),
}
"""A third of the rows, set aside before any search. They test it, so never tune on them."""

ROWS = SEARCHED | HELD_OUT
