"""How much memory training will need, and what to say when there is not enough."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.config.resolve import Config
from gptlab.model.build import build_meta_model, build_model
from gptlab.model.cost import representative_layers
from gptlab.model.fast import LONGEST_BY_HAND, fused_chunk_size
from gptlab.model.gpt import GPT, TensorFunction
from gptlab.model.head import chunk_size, copies_of_logits, is_fused
from gptlab.model.modifier import modifiers_of
from gptlab.model.patching import wrap_layers
from gptlab.support.console import format_bytes, format_count
from gptlab.support.errors import GptlabError
from gptlab.training.machine import Machine, host_memory_limit, micro_batch_size

_RUNTIME = psutil.Process().memory_info().rss + 150e6
"""Python and torch, whose builds differ in size, and the libraries that a run loads later."""
_GPT2_BLOCK = 16
"""What a plain block keeps for its backward pass, in copies of the residual stream."""
_HEAP_SLACK = 1.12
"""Freed activations leave holes in a CPU's heap."""


def estimate(
    config: Config, params: int, vocab_size: int, device: str, precision: str
) -> dict[str, int]:
    """Peak bytes by purpose. It needs no GPU, whatever `device` is."""
    model = config.model
    tokens = micro_batch_size(config.training) * model.context
    is_chunked = device == "cpu" and precision != "fp16"
    stream = 4 * tokens * model.width
    try:
        outside, *blocks = (tokens * _saved_per_token(config, device, precision)).tolist()
    except Exception:  # a plugin need not work with some layers missing, or in short windows
        outside, blocks = 2 * stream, [_GPT2_BLOCK * stream] * model.layers
    if (device, precision) == ("cpu", "bf16") and model.context <= LONGEST_BY_HAND:
        # Attention's weights, about half of them.
        blocks = [block + tokens * model.heads * model.context for block in blocks]
    # The backward pass of one block needs about as much again as the block stored.
    if config.machine.activation_checkpointing:
        activations = model.layers * stream + 2 * max(blocks) - stream
    else:
        activations = sum(blocks) + max(blocks)
    activations += outside + 2 * stream
    shapes = build_meta_model(config, vocab_size=2)
    passes = 1 + sum(modifier.head_passes for modifier in modifiers_of(shapes.loss))
    with_copy = 4 if precision == "fp32" else 6  # bytes, with those of a copy in half precision
    if is_chunked and is_fused(shapes.head, shapes.loss):
        logits = with_copy * vocab_size * min(tokens, fused_chunk_size(vocab_size))
    else:  # what is kept, and two gradients, in fp32
        rows = min(tokens, chunk_size(vocab_size, model.width)) if is_chunked else tokens
        kept = copies_of_logits(shapes.head, shapes.loss, passes if rows == tokens else 1)
        logits = round(4 * (kept + 2) * vocab_size * rows)
    # A table's new gradient is whole before it is added to an earlier one.
    added = model.tie_embeddings or config.training.grad_accum > 1
    parts = {
        "runtime": _RUNTIME if device == "cpu" else 0,  # on a GPU only tensors are counted
        "weights": params * with_copy,
        "gradients": 4 * (params + added * vocab_size * model.width),
        "optimizer": 8 * params,
        "activations": activations * (_HEAP_SLACK if device == "cpu" else 1),
        "logits": logits,
    }
    return {name: round(value) for name, value in parts.items()}


def _saved_per_token(config: Config, device: str, precision: str) -> Tensor:
    """Bytes kept for the backward pass, outside the blocks and in each, from short windows."""
    context, half = config.model.context, precision != "fp32"
    # The plain CPU path keeps attention weights for dropout; fused kernels redraw the mask.
    dropout = config.model.dropout if device == "cpu" and not half else 0.0
    probe = config.but(context=16 if context <= 64 else 128, dropout=dropout)
    counts = representative_layers(build_meta_model(probe, vocab_size=2))
    model = build_model(probe, vocab_size=2, only=counts)

    def per_token(length: int) -> Tensor:
        """A second window adds a·length + b·length², and nothing that the batch does not grow."""
        return (_saved(model, 2, length, half) - _saved(model, 1, length, half)) / length

    def at_full_length() -> Tensor:
        for length in (8, 64):  # what grows in the shortest may level off past a chunk's size
            short, long = per_token(length), per_token(2 * length)
            if context <= 64 or torch.equal(short, long):
                break
        return short + (long - short).clamp(min=0) / length * (context - length)

    saved = at_full_length()
    if device == "mps":  # whose fused attention has no backward pass
        with sdpa_kernel(SDPBackend.MATH):
            weights = (at_full_length() - saved).clamp(min=0)
        saved += weights * (3 if config.model.dropout else 1)  # its mask, and what that leaves
    return saved[[0, *(1 + layer for layer, count in counts.items() for _ in range(count))]]


def _saved(model: GPT, rows: int, length: int, half: bool) -> Tensor:
    storages: dict[int, tuple[int, Tensor]] = {}
    places = [0]

    def keep(tensor: Tensor) -> None:
        storages.setdefault(tensor.untyped_storage().data_ptr(), (places[-1], tensor))

    def in_layer(index: int, layer: TensorFunction, x: Tensor) -> Tensor:
        places.append(1 + index)
        x = layer(x)
        places.append(0)
        return x

    with (
        wrap_layers(model, in_layer),
        torch.random.fork_rng(devices=[]),
        # Not bf16, which would take the CPU's own paths.
        torch.autocast("cpu", torch.float16, enabled=half),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        model.features(torch.zeros(rows, length, dtype=torch.long))
    totals = torch.zeros(1 + len(model.blocks), dtype=torch.float64)
    for place, tensor in storages.values():
        totals[place] += tensor.untyped_storage().nbytes()
    storages.clear()
    return totals


def check_weights_fit(params: int, bytes_each: int, limit: int) -> None:
    needed, limit = max(
        (params * bytes_each, limit), (params * 4, host_memory_limit()), key=_excess
    )
    if needed > limit:
        raise GptlabError(
            f"A model of {format_count(params)} parameters needs {format_bytes(needed)} of memory "
            "before any "
            f"batch, and the limit here is {format_bytes(limit)}.\n"
            "Lower --width, --layers or the vocabulary (--compact-vocab)."
        )


def _excess(needed_and_limit: tuple[int, int]) -> int:
    return needed_and_limit[0] - needed_and_limit[1]


def check_training_fits(config: Config, params: int, vocab_size: int, machine: Machine) -> int:
    """Returns the estimate, in bytes."""
    limit = machine.memory_limit()
    check_weights_fit(params, 16, limit)
    parts = estimate(config, params, vocab_size, machine.device.type, machine.precision)
    needed, per_batch = sum(parts.values()), parts["activations"] + parts["logits"]
    # A GPU fails at once and cleanly, so it gets the benefit of the doubt. A CPU is killed.
    if needed > limit * (2 if machine.device.type == "cuda" else 1):
        room = (0.8 * limit - (needed - per_batch)) / per_batch
        raise GptlabError(
            f"Training needs about {format_bytes(needed)} of memory, and the limit here is "
            f"{format_bytes(limit)}.\n" + _remedy(config, room)
        )
    return needed


def _remedy(config: Config, room: float) -> str:
    """`room` is the share of the batch that should fit."""
    training = config.training
    total, largest = training.sequences_per_step, min(int(micro_batch_size(training) * room), 2**16)
    if largest < 1:
        return "Try --activation-checkpointing, a shorter --context or a smaller model."
    batch = next(rows for rows in range(largest, 0, -1) if total % rows == 0)
    return f"--batch-size {batch} --grad-accum {total // batch} keeps the same tokens per update."


@contextmanager
def explain_out_of_memory(config: Config, machine: Machine) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in phrases):
            raise
        raise GptlabError(
            f"Out of memory on {machine.device}, whose limit is "
            f"{format_bytes(machine.memory_limit())}.\n" + _remedy(config, room=0.5)
        ) from error
