"""Everything that a run can be told. One field is a flag, a TOML key and a W&B column.

Its traits, which `Option` explains, say how names, reuse, privacy and resuming treat it.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.config.options import Option, options_of, setting
from gptlab.support.errors import GptlabError

STDLIB = "python-stdlib"
TINY_SHAKESPEARE = "tinyshakespeare"
HUB = "hf:"

BUDGETS = ("steps", "tokens", "epochs", "minutes")
DEFAULT_STEPS = 500
FULL_LR_MAX_WIDTH = 256
_DERIVED: Any = None
"""The default of a setting that is derived unless given, and cannot be given as None."""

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


def _default_lr(width: int) -> float:
    """At 0.003, one default run in six stalls, and that would swamp most variants' effects.

    Even this rate would wreck a wide model, so it falls as 1 / width.
    """
    return float(f"{2e-3 * min(1, FULL_LR_MAX_WIDTH / width):.2g}")


@dataclass(frozen=True)
class ModelConfig:
    norm: str = setting("layernorm", "Normalisation.", slot="norm", by_layer=True)
    ffn: str = setting("gelu", "Feed-forward network.", slot="ffn", by_layer=True)
    pos: str = setting("learned", "Position scheme.", slot="pos")
    attn: str = setting("mha", "Attention.", slot="attn", by_layer=True)
    block: str = setting("prenorm", "How a block joins its parts.", slot="block", by_layer=True)
    embed: str = setting("plain", "From ids to the residual stream.", slot="embed")
    stack: str = setting("sequential", "The loop over the blocks.", slot="stack")
    lm_head: str = setting("linear", "From hidden states to logits.", slot="lm_head")
    loss: str = setting("cross-entropy", "The training objective.", slot="loss")
    init: str = setting("gpt2", "The first weights.", slot="init")
    qk_norm: str | None = setting(None, "A norm to apply to queries and keys.", slot="norm")
    layers: int = setting(4, "Number of blocks.", above=0, at_most=1024, inherit="fixed")
    heads: int = setting(4, "Attention heads.", above=0, inherit="fixed")
    width: int = setting(
        128, "Width of the residual stream.", above=0, at_most=2**20, inherit="fixed"
    )
    context: int = setting(64, "Tokens in a window.", above=0, at_most=2**24, inherit="shape")
    dropout: float = setting(0.0, "On embeddings, attention and branches.", at_least=0, below=1)
    bias: bool = setting(True, "Biases in linear layers and norms.", inherit="shape")
    qkv_bias: bool | None = setting(
        None, "Biases on q, k and v; follows --bias.", derive=lambda s: s.bias, inherit="shape"
    )
    tie_embeddings: bool = setting(
        True, "Share the token table with the output head.", inherit="fixed"
    )

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise GptlabError(
                f"--width {self.width} is not divisible by --heads {self.heads}. "
                "Each head takes an equal share of the width; change one of them."
            )


@dataclass(frozen=True)
class ReadingConfig:
    """Which text to read. `eval` takes these too."""

    data: tuple[str, ...] | None = setting(
        (STDLIB,),
        f"Files, folders, globs, {HUB}OWNER/NAME[@REVISION] or {TINY_SHAKESPEARE}.",
        is_path=True,
        private=True,
        resumable=True,
    )
    field: str | tuple[str, ...] | None = setting(
        None,
        "The column, JSON key or XML element with the text. Repeat it for several.",
        private=True,
        repeatable=True,
    )
    format: str | None = setting(None, "Read every file as this, whatever its name; text is raw.")
    encoding: str | None = setting(None, "Encoding of files that are not UTF-8, such as shift_jis.")
    max_documents: int | None = setting(None, "Read only the first documents.", above=0)
    dedupe: bool = setting(False, "Drop each document that repeats an earlier one.")

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else self.field or ()


@dataclass(frozen=True)
class DataConfig(ReadingConfig):
    split: str | None = setting(
        None, "TRAIN/VAL/TEST percentages. By default the last 10%, at most 128 KiB, validates."
    )
    fold: str | None = setting(None, "I/K validates on the I-th of K stretches of the text.")
    tokenizer: str | None = setting(
        None,
        "bpe (the default for text), char, byte, gpt2, cl100k_base or o200k_base.",
        inherit="vocabulary",
    )
    vocab_size: int | None = setting(
        None,
        "Tokens in all, bytes and end-of-text included.",
        above=1,
        at_most=2**24,
        inherit="vocabulary",
    )
    compact_vocab: bool = setting(
        False, "Keep only the tokens that the training split uses.", inherit="vocabulary"
    )
    stride: int | None = setting(
        None, "Tokens between windows; the context by default.", above=0, derive=lambda s: s.context
    )

    def __post_init__(self) -> None:
        self.split_fractions()
        self.fold_index()

    def fold_index(self) -> tuple[int, int] | None:
        if self.fold is None:
            return None
        match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", self.fold)
        if not match or int(match[2]) < 2 or not 1 <= int(match[1]) <= int(match[2]):
            raise GptlabError(f"--fold takes one of two or more, such as 2/5, not {self.fold!r}.")
        return int(match[1]), int(match[2])

    def split_fractions(self) -> tuple[float, ...] | None:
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
    # It is only a name. What it affects are the settings that it gives.
    protocol: str | None = setting(
        None, "A recipe for comparisons, or its .py file.", affects="nothing"
    )
    optimizer: str = setting("adamw", "Optimizer.", slot="optimizer")
    schedule: str = setting("cosine", "Learning-rate schedule.", slot="schedule")
    steps: int | None = setting(None, f"Budget in updates; {DEFAULT_STEPS} by default.", above=0)
    tokens: int | None = setting(None, "Budget in tokens, such as 10M.", above=0)
    epochs: int | None = setting(None, "Budget in passes over the training windows.", above=0)
    minutes: float | None = setting(
        None, "Budget in time, which is turned into steps at the start.", above=0, at_most=1e6
    )
    batch_size: int = setting(16, "Windows in one forward pass.", above=0, resumable=True)
    grad_accum: int = setting(1, "Batches in one update.", above=0, at_most=2**16, resumable=True)
    lr: float = setting(
        _DERIVED,
        f"Peak learning rate; 0.002, and less past width {FULL_LR_MAX_WIDTH}.",
        above=0,
        at_most=1e30,
        derive=lambda s: _default_lr(s.width),
    )
    min_lr: float | None = setting(
        None,
        "Last learning rate; a tenth of --lr.",
        at_least=0,
        derive=lambda s: float(f"{s.lr / 10:.12g}"),
    )
    warmup: str = setting("20%", "Warm-up, as steps (100) or a share of them (2%).")
    weight_decay: float = setting(0.1, "Decay of matrices and tables.", at_least=0)
    betas: tuple[float, float] = setting((0.8, 0.99), "AdamW's betas.", at_least=0, below=1)
    grad_clip: float = setting(1.0, "Largest gradient norm; 0 turns clipping off.", at_least=0)
    eval_every: int | None = setting(None, "Steps between validations.", above=0, affects="run")
    eval_tokens: int | None = setting(None, "Validate on only the first tokens.", above=1)
    keep: Literal["last", "best"] = setting(
        "last", "Which weights the run ends with: the last, or those that validated best."
    )
    log_every: int = setting(10, "Steps between logged rows.", above=0, affects="run")
    probe: tuple[Literal["gradients", "activations", "attention"], ...] | None = setting(
        None, "Also log, by layer: any of gradients,activations,attention.", affects="run"
    )
    checkpoint_every: str = setting(
        "10m",
        "Steps (500) or time (30s, 10m, 1h) between saves.",
        affects="nothing",
        resumable=True,
    )
    seed: int = setting(0, "Keys initial weights, batches and dropout.", at_least=0, affects="run")
    init_salt: int = setting(0, "Other initial weights with the same batches.", at_least=0)
    init_from: str | None = setting(
        None, f"A run, a GPT-2 folder or {HUB}OWNER/NAME to fine-tune.", is_path=True, private=True
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d+|\d\d?(\.\d+)?%", self.warmup):
            raise GptlabError(
                f"--warmup takes steps (100) or a share below 100% (2%), not {self.warmup!r}."
            )
        self.checkpoint_interval()
        if self.min_lr is not None and self.min_lr > self.lr:
            raise GptlabError(f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}. Lower it.")

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.grad_accum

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
class DeviceConfig:
    """Where to compute. `sample` and `eval` take these too."""

    # Which card it is affects nothing. Its type does, and a study counts that.
    device: str = setting(
        "auto", "auto, cpu, mps, cuda or cuda:N.", affects="nothing", resumable=True
    )
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16"] = setting(
        "auto", "Arithmetic. fastest is auto, but bf16 on a CPU that has it.", resumable=True
    )
    threads: int | None = setting(
        None, "CPU threads.", above=0, at_most=1024, affects="nothing", resumable=True
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", self.device):
            raise GptlabError(
                f"--device takes auto, cpu, mps, cuda or cuda:N, not {self.device!r}."
            )


@dataclass(frozen=True)
class MachineConfig(DeviceConfig):
    compile: bool | None = setting(
        None, "torch.compile; by default on for long runs.", affects="run", resumable=True
    )
    activation_checkpointing: bool = setting(
        False, "Recompute activations to save memory.", affects="run", resumable=True
    )


@dataclass(frozen=True)
class OutputConfig:
    out: str | None = setting(
        None,
        "The folder to write; a new one under runs/ by default.",
        affects="nothing",
        private=True,
    )
    tidy_sample: bool = setting(
        False,
        "Let the closing sample follow the last lines of the training text, at --top-p 0.8.",
        affects="nothing",
    )
    wandb: Literal["auto", "online", "offline", "disabled"] = setting(
        "auto",
        "auto is online with credentials and offline without.",
        affects="nothing",
        resumable=True,
    )
    wandb_project: str = setting("gptlab", "W&B project.", affects="nothing", resumable=True)
    wandb_text: bool = setting(
        False,
        "Let W&B have samples and paths of your own corpus.",
        affects="nothing",
        resumable=True,
    )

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
CORE_OPTIONS = {option.key: option for group in GROUPS.values() for option in options_of(group)}
SIZE = Option("size", "size", Literal[tuple(SIZES)], True, None, "A preset shape.")
"""Not a setting, but short for four."""

MODEL_SLOTS = tuple(option.key for option in options_of(ModelConfig) if option.slot == option.key)
SLOTS = tuple(key for key, option in CORE_OPTIONS.items() if option.slot == key)
