"""Everything that a run can be told, as frozen dataclasses. A field's name is its flag."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.config.options import option
from gptlab.support.errors import GptlabError

STDLIB = "python-stdlib"
TINY_SHAKESPEARE = "tinyshakespeare"
HUB = "hf:"

BUDGETS = ("steps", "tokens", "epochs")
DEFAULT_STEPS = 500
_TUNED_RATE, _TUNED_WIDTH = 2e-3, 256

SHAPE = ("layers", "heads", "width", "context")
SIZES = {
    "tiny": (4, 4, 128, 64),
    "mini": (6, 6, 192, 128),
    "small": (6, 6, 384, 256),
    "base": (8, 8, 512, 512),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}


@dataclass(frozen=True)
class ModelConfig:
    norm: str = option("layernorm", "Normalisation.", slot="norm")
    ffn: str = option("gelu", "Feed-forward network.", slot="ffn")
    pos: str = option("learned", "Position scheme.", slot="pos")
    attn: str = option("mha", "Attention.", slot="attn")
    block: str = option("prenorm", "How a block joins its parts.", slot="block")
    qk_norm: str | None = option(None, "A norm to apply to queries and keys.", slot="norm")
    layers: int = option(SIZES["tiny"][0], "Number of blocks.", above=0, at_most=1024)
    heads: int = option(SIZES["tiny"][1], "Attention heads.", above=0)
    width: int = option(SIZES["tiny"][2], "Width of the residual stream.", above=0, at_most=2**20)
    context: int = option(SIZES["tiny"][3], "Tokens in a window.", above=0, at_most=2**24)
    dropout: float = option(0.0, "On embeddings, attention and branches.", at_least=0, below=1)
    bias: bool = option(True, "Biases in linear layers and norms.")
    qkv_bias: bool | None = option(
        None, "Biases on q, k and v; follows --bias.", derive=lambda model: model.bias
    )
    tie_embeddings: bool = option(True, "Share the token table with the output head.")

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise GptlabError(
                f"--width {self.width} is not divisible by --heads {self.heads}. "
                "Each head takes an equal share of the width; change one of them."
            )


@dataclass(frozen=True)
class DataConfig:
    data: tuple[str, ...] | None = option(
        (STDLIB,), f"Files, folders, globs, {HUB}OWNER/NAME or {TINY_SHAKESPEARE}."
    )
    field: str | None = option(None, "The XML element, JSON key or Parquet column with the text.")
    encoding: str | None = option(None, "Encoding of files that are not UTF-8, such as shift_jis.")
    max_documents: int | None = option(None, "Read only the first documents.", above=0)
    split: str | None = option(
        None, "TRAIN/VAL/TEST percentages. By default the last 10%, at most 128 KiB, validates."
    )
    tokenizer: str | None = option(
        None, "bpe (the default for text), char, byte, gpt2, cl100k_base or o200k_base."
    )
    vocab_size: int | None = option(
        None, "Tokens in all, bytes and end-of-text included.", above=1, at_most=2**24
    )
    compact_vocab: bool = option(False, "Keep only the tokens that the training split uses.")
    stride: int | None = option(None, "Tokens between windows; the context by default.", above=0)

    def __post_init__(self) -> None:
        self.shares()

    def shares(self) -> tuple[float, ...] | None:
        """Training, validation and test, as fractions of the text."""
        if self.split is None:
            return None
        parts = [part.strip().removesuffix("%") for part in self.split.split("/")]
        if len(parts) in (2, 3) and all(re.fullmatch(r"\d+(\.\d+)?", part) for part in parts):
            shares = tuple(float(part) / 100 for part in [*parts, "0"][:3])
            if shares[0] > 0 and abs(sum(shares) - 1) < 1e-9:
                return shares
        raise GptlabError(
            "--split takes percentages for training (above zero), validation and test that add "
            f"up to 100, such as 70/20/10, not {self.split!r}."
        )


@dataclass(frozen=True)
class TrainConfig:
    optimizer: str = option("adamw", "Optimizer.", slot="optimizer")
    schedule: str = option("cosine", "Learning-rate schedule.", slot="schedule")
    steps: int | None = option(None, f"Budget in updates; {DEFAULT_STEPS} by default.", above=0)
    tokens: int | None = option(None, "Budget in tokens, such as 10M.", above=0)
    epochs: int | None = option(None, "Budget in passes over the training windows.", above=0)
    batch_size: int = option(16, "Windows in one forward pass.", above=0)
    grad_accum: int = option(1, "Batches in one update.", above=0, at_most=2**16)
    lr: float = option(
        _TUNED_RATE, "Peak learning rate; by default less past width 256.", above=0, at_most=1e30
    )
    min_lr: float | None = option(None, "Last learning rate; a tenth of --lr.", at_least=0)
    warmup: str = option("20%", "Warm-up, as steps (100) or a share of them (2%).")
    weight_decay: float = option(0.1, "Decay of matrices and tables.", at_least=0)
    betas: tuple[float, float] = option((0.8, 0.99), "AdamW's betas.", at_least=0, below=1)
    grad_clip: float = option(1.0, "Largest gradient norm; 0 turns clipping off.", at_least=0)
    eval_every: int | None = option(None, "Steps between validations.", above=0)
    eval_tokens: int | None = option(None, "Validate on only the first tokens.", above=1)
    log_every: int = option(10, "Steps between logged rows.", above=0)
    checkpoint_every: str = option("10m", "Steps (500) or time (30s, 10m, 1h) between saves.")
    seed: int = option(0, "Keys the initial weights, the batches and dropout.", at_least=0)
    init_salt: int = option(0, "Other initial weights with the same batches.", at_least=0)
    init_from: str | None = option(None, f"A run, a GPT-2 folder or {HUB}OWNER/NAME to fine-tune.")

    def __post_init__(self) -> None:
        self.warmup_steps(1)
        self.checkpoint_interval()
        if self.min_lr is not None and self.min_lr > self.lr:
            raise GptlabError(f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}. Lower it.")

    @property
    def windows_per_update(self) -> int:
        return self.batch_size * self.grad_accum

    def warmup_steps(self, steps: int) -> int:
        """Always fewer than `steps`, so that the schedule still ends at its minimum."""
        if re.fullmatch(r"\d+", self.warmup):
            return min(int(self.warmup), steps - 1)
        if re.fullmatch(r"\d\d?(\.\d+)?%", self.warmup):
            return min(round(float(self.warmup[:-1]) / 100 * steps), steps - 1)
        raise GptlabError(
            f"--warmup takes steps (100) or a share below 100% (2%), not {self.warmup!r}."
        )

    def checkpoint_interval(self) -> tuple[float, Literal["steps", "seconds"]]:
        match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([smh])", self.checkpoint_every)
        if not match or not float(match[1] or match[2]):
            raise GptlabError(
                "--checkpoint-every takes steps (500) or a time (30s, 10m, 1h) above zero, "
                f"not {self.checkpoint_every!r}."
            )
        if match[1]:
            return int(match[1]), "steps"
        return float(match[2]) * {"s": 1, "m": 60, "h": 3600}[match[3]], "seconds"


@dataclass(frozen=True)
class MachineConfig:
    device: str = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "Arithmetic.")
    compile: bool | None = option(None, "torch.compile; by default on for long runs on CUDA.")
    threads: int | None = option(None, "CPU threads.", above=0, at_most=1024)
    activation_checkpointing: bool = option(False, "Recompute activations to save memory.")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", self.device):
            raise GptlabError(
                f"--device takes auto, cpu, mps, cuda or cuda:N, not {self.device!r}."
            )


@dataclass(frozen=True)
class OutputConfig:
    out: str | None = option(None, "The folder to write; a new one under runs/ by default.")
    wandb: Literal["auto", "online", "offline", "disabled"] = option(
        "auto", "auto is online with credentials and offline without."
    )
    wandb_project: str = option("gptlab", "W&B project.")
    wandb_text: bool = option(False, "Let W&B have samples and paths of your own corpus.")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", self.wandb_project):
            raise GptlabError("--wandb-project takes up to 128 characters, none of / \\ # ? % :")


GROUPS: dict[str, type] = {
    "model": ModelConfig,
    "data": DataConfig,
    "training": TrainConfig,
    "machine": MachineConfig,
    "output": OutputConfig,
}


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    data: DataConfig
    training: TrainConfig
    machine: MachineConfig
    output: OutputConfig
    variant_options: Mapping[str, Any]
    """Options of the selected variants, by prefixed key."""

    def settings(self) -> dict[str, Any]:
        """One flat mapping, keyed like the flags."""
        groups = [dataclasses.asdict(getattr(self, name)) for name in GROUPS]
        return {key: value for group in groups for key, value in group.items()} | dict(
            self.variant_options
        )

    def but(self, **changes: Any) -> "Config":
        """A copy with some core settings replaced by values that are already valid."""
        groups = {}
        for name in GROUPS:
            group = getattr(self, name)
            own = {key: value for key, value in changes.items() if hasattr(group, key)}
            groups[name] = dataclasses.replace(group, **own)
        return dataclasses.replace(self, **groups)


def default_rate(width: int) -> float:
    """The rate that suits the default model would wreck a wide one, so it falls as 1 / width."""
    return float(f"{_TUNED_RATE * min(1, _TUNED_WIDTH / width):.2g}")


def is_path(source: str) -> bool:
    return source not in (STDLIB, TINY_SHAKESPEARE) and not source.startswith(HUB)
