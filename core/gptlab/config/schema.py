"""The core's settings. Each field is a flag, a TOML key and a W&B column.

A field's traits, which `Option` explains, decide how naming, reuse, privacy and resuming treat it.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from gptlab.config.choices import Choice, parse_choices
from gptlab.config.options import Option, key_of, options_of, setting
from gptlab.support.errors import GptlabError, unknown_name_error

STDLIB = "python-stdlib"
TINY_SHAKESPEARE = "tinyshakespeare"
HUB = "hf:"

LR_KEYS = frozenset({"lr", "min_lr"})
BUDGETS = ("steps", "tokens", "epochs", "minutes")
"""The settings that give the length of a run. Only one of them is set at a time."""
DEFAULT_STEPS = 500
FULL_LR_MAX_WIDTH = 256
"""The width above which the default learning rate is reduced."""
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
    """Return the default learning rate: 0.002, falling as 1 / width for wide models."""
    # At 0.003, one default run in six stalls, which would swamp most variants' effects.
    lr = 2e-3 * min(1, FULL_LR_MAX_WIDTH / width)
    return float(f"{lr:.2g}")


@dataclass(frozen=True)
class ModelConfig:
    """The model's variants and shape."""

    norm: str = setting("layernorm", "Choose the normalisation layer.", slot="norm", by_layer=True)
    ffn: str = setting("gelu", "Choose the feed-forward network.", slot="ffn", by_layer=True)
    pos: str = setting("learned", "Choose the position encoding.", slot="pos")
    attn: str = setting("mha", "Choose the attention layer.", slot="attn", by_layer=True)
    block: str = setting(
        "prenorm", "Choose how a block connects its layers.", slot="block", by_layer=True
    )
    embed: str = setting("plain", "Choose the token embedding.", slot="embed")
    stack: str = setting("sequential", "Choose how the blocks are chained.", slot="stack")
    lm_head: str = setting("linear", "Choose the output head, which gives logits.", slot="lm_head")
    linear: str = setting(
        "plain", "Choose what every linear layer computes.", slot="linear", by_layer=True
    )
    loss: str = setting("cross-entropy", "Choose the training loss.", slot="loss")
    init: str = setting("gpt2", "Choose how the weights are initialised.", slot="init")
    init_std: float = setting(
        0.02, "Set the standard deviation of the initial weights.", above=0, at_most=100
    )
    qk_norm: str | None = setting(None, "Apply this norm to queries and keys.", slot="norm")
    layers: int = setting(4, "Set the number of blocks.", above=0, at_most=1024, inherit="fixed")
    heads: int = setting(4, "Set the number of attention heads.", above=0, inherit="fixed")
    width: int = setting(
        128, "Set the width of the residual stream.", above=0, at_most=2**20, inherit="fixed"
    )
    ffn_width: int | None = setting(
        None,
        "Set the feed-forward network's hidden width. The default is 4 × --width, or 8/3 if gated.",
        above=0,
        at_most=2**24,
        inherit="shape",
    )
    context: int = setting(
        64, "Set the sequence length, in tokens.", above=0, at_most=2**24, inherit="shape"
    )
    dropout: float = setting(
        0.0, "Set the dropout on embeddings, attention and residual branches.", at_least=0, below=1
    )
    norm_eps: float = setting(1e-5, "Set the ε of the norms.", above=0, at_most=1, inherit="shape")
    bias: bool = setting(True, "Use biases in linear layers and norms.", inherit="shape")
    qkv_bias: bool | None = setting(
        None,
        "Use biases for queries, keys and values. By default it follows --bias.",
        derive=lambda settings: settings.bias,
        inherit="shape",
    )
    tie_embeddings: bool = setting(
        True, "Use the token embedding's weights in the output head too.", inherit="fixed"
    )

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise GptlabError(
                f"--width {self.width} is not divisible by --heads {self.heads}. "
                "The width is split equally among the heads, so change one of them."
            )


@dataclass(frozen=True)
class ReadingConfig:
    """Which text to read, and how. `eval` takes these settings too."""

    data: tuple[str, ...] | None = setting(
        (STDLIB,),
        f"Read text from files, folders, globs, {HUB}OWNER/NAME[@REVISION] or {TINY_SHAKESPEARE}.",
        is_path=True,
        private=True,
        resumable=True,
    )
    field: str | tuple[str, ...] | None = setting(
        None,
        "Take the text from this column, JSON key or XML element. Repeat the flag for several.",
        private=True,
        repeatable=True,
    )
    format: str | None = setting(
        None, "Read every file in this format, whatever its name. `text` reads a file as it is."
    )
    encoding: str | None = setting(
        None, "Decode files that are not UTF-8 with this encoding, such as shift_jis."
    )
    max_documents: int | None = setting(None, "Read only the first N documents.", above=0)
    dedupe: bool = setting(False, "Drop each document that repeats an earlier one.")

    @property
    def fields(self) -> tuple[str, ...]:
        """The values of --field, always as a tuple."""
        if isinstance(self.field, str):
            return (self.field,)
        return self.field or ()


@dataclass(frozen=True)
class DataConfig(ReadingConfig):
    """How the text is read, split and tokenized."""

    task: str | None = setting(None, "Train on this synthetic task in place of text.", slot="task")
    split: str | None = setting(
        None,
        "Split the text by TRAIN/VAL/TEST percentages. By default the last 10%, up to 128 KiB, is "
        "for validation.",
    )
    fold: str | None = setting(None, "Given I/K, validate on the I-th of K parts of the text.")
    val_half: Literal["first", "second"] | None = setting(
        None, "Validate on only this half of the validation split, as `try` does."
    )
    tokenizer: str | None = setting(
        None,
        "Choose the tokenizer: bpe (the default for text), char, byte, gpt2, cl100k_base or "
        "o200k_base.",
        inherit="vocabulary",
    )
    vocab_size: int | None = setting(
        None,
        "Set the size of the vocabulary, including the bytes and end-of-text.",
        above=1,
        at_most=2**24,
        inherit="vocabulary",
    )
    compact_vocab: bool = setting(
        False, "Keep only the tokens that the training split uses.", inherit="vocabulary"
    )
    stride: int | None = setting(
        None,
        "Start a training sequence every N tokens. The default is --context.",
        above=0,
        derive=lambda settings: settings.context,
    )

    def __post_init__(self) -> None:
        # Each raises if its flag is malformed.
        self.split_fractions()
        self.fold_index()

    def fold_index(self) -> tuple[int, int] | None:
        """Parse --fold I/K into (I, K), where I counts from 1. Return None if it is not set."""
        if self.fold is None:
            return None
        if match := re.fullmatch(r"(\d{1,4})/(\d{1,4})", self.fold):
            index, count = int(match[1]), int(match[2])
            if count >= 2 and 1 <= index <= count:
                return index, count
        raise GptlabError(f"--fold takes one of two or more folds, such as 2/5, not {self.fold!r}.")

    def split_fractions(self) -> tuple[float, ...] | None:
        """Parse --split into fractions for training, validation and test, or None if not set."""
        if self.split is None:
            return None
        parts = [part.strip().removesuffix("%") for part in self.split.split("/")]
        if len(parts) == 2:
            parts.append("0")
        if len(parts) == 3 and all(re.fullmatch(r"\d+(\.\d+)?", part) for part in parts):
            fractions = tuple(float(part) / 100 for part in parts)
            if fractions[0] > 0 and abs(sum(fractions) - 1) < 1e-9:
                return fractions
        raise GptlabError(
            "--split takes percentages for training (above zero), validation and test that add "
            f"up to 100, such as 70/20/10, not {self.split!r}."
        )


@dataclass(frozen=True)
class TrainConfig:
    """The optimizer, the length of the run, and how often it is validated, logged and saved."""

    # A protocol affects a run only through the other settings that it sets.
    protocol: str | None = setting(
        None, "Follow a recipe for comparisons, given by name or as a .py file.", affects="nothing"
    )
    optimizer: str = setting("adamw", "Choose the optimizer.", slot="optimizer")
    schedule: str = setting("cosine", "Choose the learning-rate schedule.", slot="schedule")
    sampler: str = setting("shuffled", "Choose what each step trains on.", slot="sampler")
    mix: tuple[float, ...] | None = setting(
        None, "Take sequences from the --data paths in these proportions, such as 3,1.", at_least=0
    )
    freeze: str | None = setting(
        None, "Do not train these slots' weights, as in embed+pos+block@0-5, or `all` but adapters."
    )
    steps: int | None = setting(
        None, f"Train for N optimizer steps. The default is {DEFAULT_STEPS}.", above=0
    )
    tokens: int | None = setting(None, "Train on N tokens, such as 10M.", above=0)
    epochs: int | None = setting(None, "Train for N passes over the training sequences.", above=0)
    minutes: float | None = setting(
        None,
        "Train for about this many minutes, which are converted to steps at the start.",
        above=0,
        at_most=1e6,
    )
    batch_size: int = setting(
        16, "Set the number of sequences in a micro-batch.", above=0, resumable=True
    )
    grad_accum: int = setting(
        1, "Set the number of micro-batches in a step.", above=0, at_most=2**16, resumable=True
    )
    lr: float = setting(
        _DERIVED,
        f"Set the peak learning rate. The default is 0.002, or less above width "
        f"{FULL_LR_MAX_WIDTH}.",
        above=0,
        at_most=1e30,
        derive=lambda settings: _default_lr(settings.width),
    )
    min_lr: float | None = setting(
        None,
        "Set the final learning rate. The default is a tenth of --lr.",
        at_least=0,
        derive=lambda settings: float(f"{settings.lr / 10:.12g}"),
    )
    warmup: str = setting("20%", "Warm up for a number of steps (100) or a percentage (2%).")
    weight_decay: float = setting(0.1, "Set the decay of matrices and embeddings.", at_least=0)
    betas: tuple[float, float] = setting((0.8, 0.99), "Set AdamW's betas.", at_least=0, below=1)
    grad_clip: float = setting(
        1.0, "Clip gradients to this norm. 0 turns clipping off.", at_least=0
    )
    eval_every: int | None = setting(None, "Validate every N steps.", above=0, affects="run")
    eval_tokens: int | None = setting(None, "Score at most N tokens of each split.", above=1)
    keep: Literal["last", "best"] = setting(
        "last", "End the run with the last weights, or those with the lowest validation loss."
    )
    log_every: int = setting(10, "Log metrics every N steps.", above=0, affects="run")
    probe: tuple[Literal["gradients", "activations", "attention"], ...] | None = setting(
        None, "Log statistics of each layer: any of gradients,activations,attention.", affects="run"
    )
    checkpoint_every: str = setting(
        "10m",
        "Save a checkpoint at this interval, in steps (500) or time (30s, 10m, 1h).",
        affects="nothing",
        resumable=True,
    )
    seed: int = setting(
        0, "Seed the initial weights, the batches and dropout.", at_least=0, affects="run"
    )
    init_salt: int = setting(0, "Change the initial weights, but keep the batches.", at_least=0)
    init_from: str | None = setting(
        None,
        f"Fine-tune a run, a Hugging Face folder or {HUB}OWNER/NAME.",
        is_path=True,
        private=True,
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d+|\d\d?(\.\d+)?%", self.warmup):
            raise GptlabError(
                f"--warmup takes steps (100) or a percentage below 100 (2%), not {self.warmup!r}."
            )
        if self.mix is not None and not any(self.mix):
            raise GptlabError("--mix needs a weight above 0 for at least one --data path.")
        self.checkpoint_interval()  # raises if the flag is malformed
        if self.min_lr is not None and self.min_lr > self.lr:
            raise GptlabError(f"--min-lr {self.min_lr:g} is above --lr {self.lr:g}. Lower it.")

    def frozen_slots(self) -> list[Choice]:
        """Parse --freeze into the slots that it names, each with any layers."""
        if self.freeze in (None, "none"):
            return []
        choices = parse_choices(str(self.freeze).replace(",", "+"))
        names = [*(slot.replace("_", "-") for slot in MODEL_SLOTS if slot != "init"), "all"]
        for choice in choices:
            if choice.name.replace("_", "-") not in names:
                remedy = "Each takes its own layers, as in block@0-2 or block@0+block@3."
                raise unknown_name_error("slot for --freeze", choice.name, names, remedy)
        return [Choice(key_of(choice.name), choice.layers) for choice in choices]

    @property
    def sequences_per_step(self) -> int:
        """The global batch size: the number of sequences in one optimizer step."""
        return self.batch_size * self.grad_accum

    def checkpoint_interval(self) -> tuple[float, Literal["steps", "seconds"]]:
        """Parse --checkpoint-every into an amount and its unit."""
        match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([smh])", self.checkpoint_every)
        if not match or float(match[1] or match[2]) == 0:
            raise GptlabError(
                "--checkpoint-every takes steps (500) or a time (30s, 10m, 1h) above zero, "
                f"not {self.checkpoint_every!r}."
            )
        steps, duration, unit = match.groups()
        if steps:
            return int(steps), "steps"
        return float(duration) * {"s": 1, "m": 60, "h": 3600}[unit], "seconds"


@dataclass(frozen=True)
class DeviceConfig:
    """Where to compute, and in what precision. `sample` and `eval` take these settings too."""

    # Only the device's type affects the results, and a study records that separately.
    device: str = setting(
        "auto",
        "Choose the device: auto, cpu, mps, cuda or cuda:N.",
        affects="nothing",
        resumable=True,
    )
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "Choose the precision. `fastest` is like `auto`, but uses bf16 on a CPU that supports it.",
        resumable=True,
    )
    threads: int | None = setting(
        None,
        "Set the number of CPU threads.",
        above=0,
        at_most=1024,
        affects="nothing",
        resumable=True,
    )

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", self.device):
            raise GptlabError(
                f"--device takes auto, cpu, mps, cuda or cuda:N, not {self.device!r}."
            )


@dataclass(frozen=True)
class MachineConfig(DeviceConfig):
    """The device, and the settings that only change the speed and memory use of training."""

    compile: bool | None = setting(
        None, "Use torch.compile. By default it is on for long runs.", affects="run", resumable=True
    )
    activation_checkpointing: bool = setting(
        False, "Recompute activations to save memory.", affects="run", resumable=True
    )


@dataclass(frozen=True)
class OutputConfig:
    """Where a run is written, and what it logs to W&B."""

    out: str | None = setting(
        None,
        "Write to this folder. The default is a new one under runs/.",
        affects="nothing",
        private=True,
    )
    tidy_sample: bool = setting(
        False,
        "Prompt the final sample with the end of the training text, and use --top-p 0.8.",
        affects="nothing",
    )
    wandb: Literal["auto", "online", "offline", "disabled"] = setting(
        "auto",
        "Choose how to log to W&B. `auto` is online if you are logged in, and otherwise offline.",
        affects="nothing",
        resumable=True,
    )
    wandb_project: str = setting(
        "gptlab", "Log to this W&B project.", affects="nothing", resumable=True
    )
    wandb_text: bool = setting(
        False,
        "Send samples and file paths to W&B even when the corpus is your own.",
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
SIZE = Option("size", "size", Literal[tuple(SIZES)], True, None, "Choose a preset shape.")
"""Shorthand for the four settings in `SHAPE`. It is expanded on parsing, and never stored."""

MODEL_SLOTS = tuple(option.key for option in options_of(ModelConfig) if option.slot == option.key)
SLOTS = tuple(key for key, option in CORE_OPTIONS.items() if option.slot == key)
