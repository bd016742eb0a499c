"""Whether a model's parts heed each other. One short pass shows it, whatever the weights are."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.config.options import flag
from gptlab.config.schema import CORE_OPTIONS
from gptlab.model.context import Position
from gptlab.model.gpt import GPT
from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.roles import role_of
from gptlab.model.slots import Extras
from gptlab.model.watching import around_method
from gptlab.support.console import note
from gptlab.support.errors import GptlabError

_LENGTH = 8
_OUTSIDE_THE_PASS = {"loss": {"on_input", "on_output", "on_prediction"}, "init": {"on_weight"}}
"""gptlab calls these steps itself, so no variant can skip them."""
_NEEDS = {
    "on_mask": "A mask needs an attention that adds context.position.bias to its scores.",
    "on_scores": "That step needs an attention that calls Attention.attend.",
    "on_qkv": "That step needs an attention that calls Attention.forward.",
    "on_heads": "That step needs a subclass of Attention that calls its `attend`.",
}


def require_fit(model: GPT) -> None:
    """Refuses a stack that cannot work. Ignored positions only warn: they have always trained."""
    if problem := misfit(model):
        raise GptlabError(problem)
    if problem := ignored_position(model):
        note(f"Warning: {problem} A study would refuse this arm.")


def misfit(model: GPT) -> str | None:
    """Why it cannot run with all its modifiers at work, if it cannot."""
    is_stacked = any(
        isinstance(each, Modifier) or hasattr(each, "_wants_context") for each in model.modules()
    )
    if not (is_stacked or _acting_steps(model) - {"embed"}):
        return None
    ran: set[tuple[Modifier, str]] = set()

    def noting(modifier: Modifier, step: str) -> Callable[..., Any]:
        def call(method: Callable[..., Any], *arguments: Any) -> Any:
            ran.add((modifier, step))
            return method(*arguments)

        return call

    with ExitStack() as stack:
        for modifier in modifiers_of(model):
            for step in modifier._steps:
                stack.enter_context(around_method(modifier, step, noting(modifier, step)))
        try:
            _logits(model)
        except Exception as error:
            return _failure(model, error) if is_stacked or isinstance(error, GptlabError) else None
    for base in model.modules():
        for modifier in (child for child in base.children() if isinstance(child, Modifier)):
            steps = set(modifier._steps) - _OUTSIDE_THE_PASS.get(str(role_of(base).slot), set())
            for step in sorted(step for step in steps if (modifier, step) not in ran):
                return (
                    f"{role_of(modifier).variant} cannot be stacked on {role_of(base).variant}, "
                    f"which never runs its {step}. {_NEEDS.get(step, '')}".strip()
                )
    return None


def _failure(model: GPT, error: Exception) -> str:
    names = [f"{flag(s)} {name}" for s, name in model.variants if name != CORE_OPTIONS[s].default]
    cause = str(error)
    if not isinstance(error, GptlabError):
        frames, torchs = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
        frame = [frame for frame in frames if not Path(frame.filename).is_relative_to(torchs)][-1]
        cause = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
    return f"{' with '.join(names)} cannot run. {cause}"


def ignored_position(model: GPT, steps: Sequence[str] = ()) -> str | None:
    """Which part drops what the position scheme gives it. By default, of what it really gives."""
    scheme = "rotations and biases of --pos" if steps else role_of(model.position).variant
    for step in steps or sorted(_acting_steps(model)):
        for name, modules in _users_of(model, step).items():
            if not _heeds(model, step, modules):
                return (
                    f"{name} ignores {scheme}, and would train without. It must use the result "
                    f"of context.position.{step}."
                )
    return None


@torch.no_grad()
def _acting_steps(model: GPT) -> set[str]:
    spec, position, acting = model.spec, model.position, set()
    at = torch.arange(min(_LENGTH, spec.context), device=model.device)
    x = torch.zeros(1, len(at), spec.width, device=model.device)
    q = x.view(1, spec.heads, len(at), spec.head_size)
    acts: dict[str, Callable[[], bool]] = {
        "embed": lambda: Extras().take(position.embed(x, at)) is not x,
        "transform": lambda: any(t is not q for t in Extras().take(position.transform(q, q, at))),
        "bias": lambda: position.bias(at, at) is not None,
    }
    for step, does_act in acts.items():
        if getattr(type(position), step) is not getattr(Position, step):
            try:
                acting |= {step} if does_act() else set()
            except Exception:  # it was written for one attention's shapes
                acting.add(step)
    return acting


def _users_of(model: GPT, step: str) -> dict[str, list[nn.Module]]:
    """By variant, the modules that should call it. gptlab's own do, unless a block hides it."""
    parts = [model.embedding] if step == "embed" else [*_attentions(model)] or [*model.blocks]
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


def _heeds(model: GPT, step: str, modules: Sequence[nn.Module]) -> bool:
    """Whether NaN from that step, inside those modules, reaches the logits: even through zeros."""
    inside: list[None] = []

    def poisoned(method: Callable[..., Any], first: Tensor, second: Tensor, *rest: Any) -> Any:
        if not inside:
            return method(first, second, *rest)
        if step == "bias":
            shape = model.spec.heads, len(first), len(second)
            return torch.full(shape, math.nan, device=first.device)
        return first * math.nan if step == "embed" else (first * math.nan, second * math.nan)

    try:
        clean = _logits(model)
        with ExitStack() as stack:
            stack.enter_context(around_method(model.position, step, poisoned))
            for module in modules:
                enter = module.register_forward_pre_hook(lambda *_: inside.append(None))
                stack.enter_context(enter)
                stack.enter_context(module.register_forward_hook(lambda *_: inside.pop()))
            return not torch.equal(clean, _logits(model))
    except Exception:  # it has noticed, at least
        return True


@torch.no_grad()
def _logits(model: GPT) -> Tensor:
    """Of a window that is long enough for every mask to hide something."""
    length = max([_LENGTH, *(1 + (modifier.reach or 0) for modifier in modifiers_of(model))])
    ids = torch.arange(min(length, model.spec.context), device=model.device) % model.spec.vocab_size
    return model.eval().logits(ids[None])
