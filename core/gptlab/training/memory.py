"""Estimating the memory that training needs, and advising when there is not enough."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.config.choices import parse_choices
from gptlab.config.resolve import Config
from gptlab.model.build import build_meta_model, build_model
from gptlab.model.chunks import chunk_size
from gptlab.model.cost import Cost, representative_layers
from gptlab.model.fast import MAX_UNFUSED_CONTEXT, fused_chunk_size
from gptlab.model.gpt import GPT, TensorFunction
from gptlab.model.head import copies_of_logits, is_fused
from gptlab.model.modifier import modifiers_of
from gptlab.model.patching import wrap_layers
from gptlab.model.tiles import buffer_size, tile_size, uses_tiles
from gptlab.support.console import format_bytes, format_count
from gptlab.support.errors import GptlabError
from gptlab.training.machine import Machine, host_memory_limit, micro_batch_size

_RUNTIME_BYTES = psutil.Process().memory_info().rss + 150e6
"""The memory of Python and torch, as measured now, plus the libraries that a run loads later."""
_GPT2_BLOCK = 16
"""What a plain block keeps for its backward pass, in copies of the residual stream."""
_HEAP_SLACK = 1.12
"""The factor by which heap fragmentation inflates the activations on a CPU."""


def estimate(
    config: Config, cost: Cost, vocab_size: int, device: str, precision: str
) -> dict[str, int]:
    """Estimate training's peak memory in bytes, by purpose. It needs no GPU, whatever `device`."""
    model, trainable = config.model, cost.trainable_params
    modifiers = len(parse_choices(config.training.optimizer)) - 1  # each may copy the weights
    # An embedding's new gradient exists in full before it is added to an earlier one.
    is_accumulated = model.tie_embeddings or config.training.grad_accum > 1
    extra_gradient = vocab_size * model.width if is_accumulated else 0
    slack = _HEAP_SLACK if device == "cpu" else 1
    parts = {
        "runtime": _RUNTIME_BYTES if device == "cpu" else 0,  # on a GPU only tensors are counted
        "weights": cost.params * _bytes_per_value(precision),
        "gradients": 4 * (trainable + extra_gradient),
        "optimizer": (8 + 4 * modifiers) * trainable,
        "activations": slack * _activation_bytes(config, device, precision),
        "logits": _logit_bytes(config, vocab_size, device, precision),
    }
    return {name: round(value) for name, value in parts.items()}


def _bytes_per_value(precision: str) -> int:
    """Return the bytes of an fp32 value, plus those of its copy if `precision` is a half one."""
    return 4 if precision == "fp32" else 6


def _activation_bytes(config: Config, device: str, precision: str) -> float:
    """Estimate the peak bytes of one micro-batch's activations, without the logits."""
    model = config.model
    tokens = micro_batch_size(config.training) * model.context
    stream = 4 * tokens * model.width
    try:
        outside, *blocks = (tokens * _saved_per_token(config, device, precision)).tolist()
    except Exception:  # a plugin need not work with some layers missing, or on short sequences
        outside, blocks = 2 * stream, [_GPT2_BLOCK * stream] * model.layers
    if (device, precision) == ("cpu", "bf16") and model.context <= MAX_UNFUSED_CONTEXT:
        # Unfused causal attention saves about half of its weights.
        blocks = [block + tokens * model.heads * model.context for block in blocks]
    # The backward pass of one block needs about as much again as the block saved.
    if config.machine.activation_checkpointing:
        in_blocks = model.layers * stream + 2 * max(blocks) - stream
    else:
        in_blocks = sum(blocks) + max(blocks)
    return float(in_blocks + outside + 2 * stream)


def _logit_bytes(config: Config, vocab_size: int, device: str, precision: str) -> float:
    """Estimate the peak bytes of one micro-batch's logits and their gradients."""
    tokens = micro_batch_size(config.training) * config.model.context
    model = build_meta_model(config)
    is_chunked = device == "cpu" and precision != "fp16"
    if is_chunked and is_fused(model.head, model.loss):
        return _bytes_per_value(precision) * vocab_size * min(tokens, fused_chunk_size(vocab_size))
    at_once = min(tokens, chunk_size(vocab_size, config.model.width)) if is_chunked else tokens
    buffer = 0
    if is_chunked and uses_tiles(vocab_size, tokens):
        at_once, buffer = tile_size(vocab_size), min(tokens, buffer_size(config.model.width))
    passes = 1 + sum(modifier.head_passes for modifier in modifiers_of(model.loss))
    saved = copies_of_logits(model.head, model.loss, passes if at_once == tokens else 1)
    return 4 * vocab_size * (buffer + (saved + 2) * at_once)  # with two gradients, all in fp32


def _saved_per_token(config: Config, device: str, precision: str) -> Tensor:
    """Return the bytes per token that autograd saves: outside the blocks, then in each block.

    They are measured on short sequences, and extrapolated to the run's context.
    """
    context, half = config.model.context, precision != "fp32"
    # The plain CPU path keeps attention weights for dropout; fused kernels redraw the mask.
    dropout = config.model.dropout if device == "cpu" and not half else 0.0
    probe = config.but(context=16 if context <= 64 else 128, dropout=dropout)
    meta_model = build_meta_model(probe)
    counts = representative_layers(meta_model)
    model = build_model(probe, meta_model.spec.vocab_size, only=counts)

    def per_token(length: int) -> Tensor:
        """Measure the saved bytes per token on sequences of `length` tokens."""
        # The difference between two sequences and one leaves out the weights.
        return (
            _saved_bytes(model, 2, length, half) - _saved_bytes(model, 1, length, half)
        ) / length

    def at_full_length() -> Tensor:
        """Extrapolate the saved bytes per token linearly to the run's context."""
        for length in (8, 64):  # growth on the shortest may level off past a chunk's size
            short, long = per_token(length), per_token(2 * length)
            if context <= 64 or torch.equal(short, long):
                break
        return short + (long - short).clamp(min=0) / length * (context - length)

    saved = at_full_length()
    if device == "mps":  # whose fused attention has no backward pass
        with sdpa_kernel(SDPBackend.MATH):
            weights = (at_full_length() - saved).clamp(min=0)
        saved += weights * (3 if config.model.dropout else 1)  # with dropout's mask and output
    return saved[[0, *(1 + layer for layer, count in counts.items() for _ in range(count))]]


def _saved_bytes(model: GPT, batch_size: int, length: int, half: bool) -> Tensor:
    """Run a forward pass, and return the bytes saved for backward outside and in each block."""
    storages: dict[int, tuple[int, Tensor]] = {}
    owners = [0]

    def keep(tensor: Tensor) -> None:
        """Record a tensor that autograd saves, under the layer that is running."""
        storages.setdefault(tensor.untyped_storage().data_ptr(), (owners[-1], tensor))

    def in_layer(index: int, layer: TensorFunction, x: Tensor) -> Tensor:
        """Run one layer, marking it as the owner of the tensors that are saved meanwhile."""
        owners.append(1 + index)
        x = layer(x)
        owners.append(0)
        return x

    with (
        wrap_layers(model, in_layer),
        torch.random.fork_rng(devices=[]),
        # Not bf16, which would take the CPU's own paths.
        torch.autocast("cpu", torch.float16, enabled=half),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        model.features(torch.zeros(batch_size, length, dtype=torch.long))
    totals = torch.zeros(1 + len(model.blocks), dtype=torch.float64)
    for owner, tensor in storages.values():
        totals[owner] += tensor.untyped_storage().nbytes()
    storages.clear()
    return totals


def check_weights_fit(params: int, bytes_each: float, limit: int) -> None:
    """Raise if `params` parameters of `bytes_each` bytes exceed `limit`, or the host's memory."""
    needed = params * bytes_each
    if params * 4 - host_memory_limit() > needed - limit:  # it is built on the host, in fp32
        needed, limit = params * 4, host_memory_limit()
    if needed > limit:
        raise GptlabError(
            f"A model of {format_count(params)} parameters needs {format_bytes(needed)} of memory "
            f"before any batch, and the limit here is {format_bytes(limit)}.\n"
            "Lower --width, --layers or the vocabulary (--compact-vocab)."
        )


def check_model_fits(cost: Cost, limit: int) -> None:
    """Raise if the weights, their gradients and AdamW's two moments alone exceed `limit`."""
    check_weights_fit(cost.params, 4 + 12 * cost.trainable_params / max(1, cost.params), limit)


def check_training_fits(config: Config, cost: Cost, vocab_size: int, machine: Machine) -> int:
    """Return the bytes that training is estimated to need, or raise if they will not fit."""
    limit = machine.memory_limit()
    check_model_fits(cost, limit)
    parts = estimate(config, cost, vocab_size, machine.device.type, machine.precision)
    needed, per_batch = sum(parts.values()), parts["activations"] + parts["logits"]
    # A GPU fails at once and cleanly, so it gets the benefit of the doubt. A CPU is killed.
    if needed > limit * (2 if machine.device.type == "cuda" else 1):
        fraction = (0.8 * limit - (needed - per_batch)) / per_batch
        raise GptlabError(
            f"Training needs about {format_bytes(needed)} of memory, and the limit here is "
            f"{format_bytes(limit)}.\n" + _suggest_smaller_batch(config, fraction)
        )
    return needed


def _suggest_smaller_batch(config: Config, fraction: float) -> str:
    """Return advice on shrinking the micro-batch to `fraction` of its size by accumulating."""
    training = config.training
    total = training.sequences_per_step
    largest = min(int(micro_batch_size(training) * fraction), 2**16)
    if largest < 1:
        return "Try --activation-checkpointing, a shorter --context or a smaller model."
    batch = next(size for size in range(largest, 0, -1) if total % size == 0)
    return f"--batch-size {batch} --grad-accum {total // batch} keeps the same tokens per step."


@contextmanager
def explain_out_of_memory(config: Config, machine: Machine) -> Iterator[None]:
    """Turn an out-of-memory error in this block into a GptlabError that suggests a remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in phrases):
            raise
        raise GptlabError(
            f"Out of memory on {machine.device}, whose limit is "
            f"{format_bytes(machine.memory_limit())}.\n"
            + _suggest_smaller_batch(config, fraction=0.5)
        ) from error
