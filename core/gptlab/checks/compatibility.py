"""Whether a model's parts heed each other. A few passes show it, and may spoil the model."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.checks.tiny_model import CPU, TinyModel
from gptlab.config.options import flag
from gptlab.config.schema import CORE_OPTIONS
from gptlab.model.context import Position
from gptlab.model.gpt import GPT
from gptlab.model.init import Init
from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.patching import wrap_method
from gptlab.model.roles import role_of
from gptlab.model.slots import Extras
from gptlab.support.errors import GptlabError
from gptlab.training.optim import lr_multipliers
from gptlab.training.step import Trainer

_NEEDS = {
    "on_mask": "A mask needs an attention that adds context.position.bias to its scores.",
    "on_scores": "That step needs an attention that calls Attention.attend.",
    "on_qkv": "That step needs an attention that calls Attention.forward.",
    "on_heads": "That step needs a subclass of Attention that calls its `attend`.",
}


def _is_stacked(model: GPT) -> bool:
    return any(
        isinstance(each, Modifier) or hasattr(each, "_takes_context") for each in model.modules()
    )


def needs_compatibility_check(model: GPT) -> bool:
    """An outline is enough to tell."""
    steps = _overridden_steps(model.position)
    is_custom = type(model.init) is not Init or any(_users_of(model, step) for step in steps)
    return is_custom or _is_stacked(model)


def check_tied_embeddings(model: GPT) -> str | None:
    """Then a study would credit that variant with what untying does."""
    parts = model.embedding, model.head
    if not model.spec.tie_embeddings or set.intersection(*({*p.parameters()} for p in parts)):
        return None
    names = {role_of(part).variant for part in parts} - {_default("embed"), _default("lm_head")}
    return f"{' with '.join(sorted(names))} unties the head from the token table"


def check_modifiers(model: GPT) -> str | None:
    """Why it cannot run with all its modifiers at work, if it cannot."""
    ran: set[tuple[Modifier, str]] = set()

    def noting(modifier: Modifier, step: str) -> Callable[..., Any]:
        def call(method: Callable[..., Any], *arguments: Any) -> Any:
            ran.add((modifier, step))
            result, name = method(*arguments), f"The {step} of {role_of(modifier).variant}"
            if step == "on_mask" and result is not None and result.dtype != torch.bool:
                raise GptlabError(f"{name} must give booleans, true for the keys that are seen.")
            if step != "on_mask" and result is None:
                raise GptlabError(f"{name} returns nothing.")
            return result

        return call

    with ExitStack() as stack:
        for modifier in modifiers_of(model):
            for step in modifier._hook_names:
                stack.enter_context(wrap_method(modifier, step, noting(modifier, step)))
        try:
            _logits(model)
            with torch.no_grad():  # for the loss, and whatever else runs only in training
                model.train()(_ids(model), _ids(model))
        except Exception as error:
            is_meant = _is_stacked(model) or isinstance(error, GptlabError)
            return _failure(model, error) if is_meant else None
    for base in model.modules():
        for modifier in (child for child in base.children() if isinstance(child, Modifier)):
            masks = "on_mask" in modifier._hook_names and base in set(_attentions(model.blocks))
            if base is model.init:
                ran.add((modifier, "on_weight"))  # when the weights were drawn
            elif masks and not _propagates_nan(
                model, "bias", [base]
            ):  # it may ask for a mask, and drop it
                ran.discard((modifier, "on_mask"))
            if missed := [step for step in modifier._hook_names if (modifier, step) not in ran]:
                return (
                    f"{role_of(modifier).variant} cannot be stacked on {role_of(base).variant}, "
                    f"which leaves out its {missed[0]}. {_NEEDS.get(missed[0], '')}".strip()
                )
    return None


def check_lr_multipliers(subject: TinyModel) -> str | None:
    """An init's rates split an optimizer's groups, and not every optimizer heeds a new group."""
    if set((rates := lr_multipliers(subject.fresh())).values()) <= {1}:
        return None

    def step_sizes(has_rates: bool) -> Tensor:
        model = subject.randomized()
        before = {weight: weight.detach().clone() for weight in lr_multipliers(model)}
        with nullcontext() if has_rates else wrap_method(model.init, "rate", lambda *_: 1):
            subject.train(Trainer(model, subject.config(weight_decay=0), CPU), steps=1)
        return torch.stack([(weight.detach() - was).norm() for weight, was in before.items()])

    expected = step_sizes(False) * torch.tensor([*rates.values()])
    with suppress(Exception):
        if torch.allclose(step_sizes(True), expected, rtol=0.1, atol=1e-6):
            return None
    settings = subject.config().settings
    return (
        f"--optimizer {settings['optimizer']} does not follow the rates of --init "
        f"{settings['init']}. Its step must treat each of its param_groups by that group's own "
        "keys, as some are split in two."
    )


def _failure(model: GPT, error: Exception) -> str:
    names = [f"{flag(s)} {name}" for s, name in model.variants if name != CORE_OPTIONS[s].default]
    cause = str(error)
    if not isinstance(error, GptlabError):
        frames, torchs = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
        frame = [frame for frame in frames if not Path(frame.filename).is_relative_to(torchs)][-1]
        cause = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
    return f"{' with '.join(names)} cannot run. {cause}"


def check_position_used(model: GPT, steps: Sequence[str] = ()) -> str | None:
    """Which part drops what the position scheme gives it. By default, of what it really gives."""
    scheme = "rotations and biases of --pos" if steps else role_of(model.position).variant
    for step in steps or sorted(_acting_steps(model)):
        for name, modules in _users_of(model, step).items():
            if not _propagates_nan(model, step, modules):
                return (
                    f"{name} ignores {scheme}, and would train without. It must use the result "
                    f"of context.position.{step}."
                )
    return None


@torch.no_grad()
def _acting_steps(model: GPT) -> set[str]:
    spec, position, acting = model.spec, model.position, set()
    at, x = torch.arange(spec.context), torch.zeros(1, spec.context, spec.width)
    q = x.view(1, spec.heads, len(at), spec.head_size)
    acts: dict[str, Callable[[], bool]] = {
        "embed": lambda: Extras().take(position.embed(x, at)) is not x,
        "transform": lambda: any(t is not q for t in Extras().take(position.transform(q, q, at))),
        "bias": lambda: position.bias(at, at) is not None,
    }
    for step in _overridden_steps(position):
        try:
            acting |= {step} if acts[step]() else set()
        except Exception:  # it was written for one attention's shapes
            acting.add(step)
    return acting


def _overridden_steps(position: Position) -> list[str]:
    steps = "embed", "transform", "bias"
    return [step for step in steps if getattr(type(position), step) is not getattr(Position, step)]


def _users_of(model: GPT, step: str) -> dict[str, list[nn.Module]]:
    """By variant, the modules that should call it. gptlab's own do, unless a block hides it."""
    parts = (
        [model.embedding] if step == "embed" else [*_attentions(model.blocks)] or [*model.blocks]
    )
    blocks = {role_of(block).variant for block in model.blocks} - {"", _default("block")}
    users: dict[str, list[nn.Module]] = {}
    for part in parts:
        name = role_of(part).variant
        name = min(blocks, default="") if name == _default("attn") else name
        if name not in ("", _default("embed")):
            users.setdefault(name, []).append(part)
    return users


def _default(slot: str) -> str:
    return f"{flag(slot)} {CORE_OPTIONS[slot].default}"


def _attentions(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if role_of(child).slot == "attn" else _attentions(child)


def _propagates_nan(model: GPT, step: str, modules: Sequence[nn.Module]) -> bool:
    """Whether NaN from that step, inside those modules, reaches the logits: even through zeros."""
    inside: list[None] = []

    def poisoned(side: int, method: Callable[..., Any], *arguments: Tensor) -> Any:
        first, second, *_ = arguments
        if not inside:
            return method(*arguments)
        if step == "bias":
            return torch.full((model.spec.heads, len(first), len(second)), math.nan)
        if step == "embed":
            return first * math.nan
        return tuple(x * math.nan if x is arguments[side] else x for x in (first, second))

    def notices(side: int) -> bool:
        with ExitStack() as stack:
            stack.enter_context(wrap_method(model.position, step, partial(poisoned, side)))
            for module in modules:
                enter = module.register_forward_pre_hook(lambda *_: inside.append(None))
                stack.enter_context(enter)
                stack.enter_context(module.register_forward_hook(lambda *_: inside.pop()))
            return not torch.equal(clean, _logits(model))

    try:
        clean = _logits(model)
        return all(map(notices, (0, 1) if step == "transform" else (0,)))  # queries, then keys
    except Exception:  # it has noticed, at least
        return True


def _ids(model: GPT) -> Tensor:
    return torch.arange(model.spec.context)[None] % model.spec.vocab_size


@torch.no_grad()
def _logits(model: GPT) -> Tensor:
    return model.eval().logits(_ids(model))
