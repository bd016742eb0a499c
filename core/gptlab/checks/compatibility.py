"""Checks that a model's variants work together, and that none ignores another.

Each needs a few forward passes, which may change the model's state.
"""

import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.checks.tiny_model import CPU, CannotTellError, TinyModel
from gptlab.config.options import flag
from gptlab.config.schema import CORE_OPTIONS
from gptlab.model.context import Position
from gptlab.model.gpt import GPT
from gptlab.model.init import Init
from gptlab.model.linear import variants_of
from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.patching import wrap_method
from gptlab.model.roles import role_of, walk_modules
from gptlab.model.slots import Extras
from gptlab.support.errors import GptlabError, did_you_mean
from gptlab.training.optim import lr_multipliers
from gptlab.training.step import Trainer

_HOOKS = [*(name for name in vars(Modifier) if name.startswith("on_")), "on_update"]
_HOOK_REQUIREMENTS = {
    "on_mask": "A mask needs an attention that adds context.position.bias to its scores.",
    "on_scores": "That hook needs an attention that calls Attention.attend.",
    "on_qkv": "That hook needs an attention that calls Attention.forward.",
    "on_matrix": "That hook needs the layer's own matrix, which that variant replaces.",
    "on_heads": "That hook needs a subclass of Attention that calls its `attend`.",
}


def _has_modifiers(model: GPT) -> bool:
    """Return whether the model has a modifier, or another hook that a part may not allow for."""
    marks = "_takes_context", "linear_variants", "expand_stream", "reduce_stream"
    return any(
        isinstance(each, Modifier) or any(hasattr(each, mark) for mark in marks)
        for each in model.modules()
    )


def needs_compatibility_check(model: GPT) -> bool:
    """Return whether the model has parts that could ignore each other. A meta model will do."""
    methods = _overridden_position_methods(model.position)
    has_custom_caller = any(_expected_callers(model, method) for method in methods)
    return has_custom_caller or type(model.init) is not Init or _has_modifiers(model)


def check_tied_embeddings(model: GPT) -> str | None:
    """Return a warning if a variant unties the head from the embedding despite --tie-embeddings.

    A study would credit that variant with the effect of untying.
    """
    parts = model.embedding, model.head
    if not model.spec.tie_embeddings or set.intersection(*({*p.parameters()} for p in parts)):
        return None
    names = {role_of(part).variant for part in parts} - {
        _default_flag("embed"),
        _default_flag("lm_head"),
    }
    return f"{' with '.join(sorted(names))} unties the head from the token embedding"


def check_modifiers(model: GPT) -> str | None:
    """Run the model, and return what is wrong if it fails or if a modifier's hook never runs."""
    modifiers = modifiers_of(model)
    called: set[tuple[Modifier, str]] = set()

    def record_call(modifier: Modifier, hook: str, method: Callable[..., Any], *args: Any) -> Any:
        """Call a modifier's hook, record that it ran, and raise if its result is invalid."""
        called.add((modifier, hook))
        result, name = method(*args), f"The {hook} of {role_of(modifier).variant}"
        if hook == "on_mask" and result is not None and result.dtype != torch.bool:
            raise GptlabError(f"{name} must give booleans, true for the keys that are seen.")
        if hook != "on_mask" and result is None:
            raise GptlabError(f"{name} returns nothing.")
        return result

    with ExitStack() as stack:
        for modifier in modifiers:
            for hook in modifier._hook_names:
                stack.enter_context(
                    wrap_method(modifier, hook, partial(record_call, modifier, hook))
                )
        try:
            _logits(model)
            with torch.no_grad():  # for the loss, and whatever else runs only in training
                model.train()(_ids(model), _ids(model))
        except Exception as error:
            if _has_modifiers(model) or isinstance(error, GptlabError):
                return _describe_failure(model, error)
            raise CannotTellError(f"The model raised {type(error).__name__}: {error}") from error
    idle = _idle_linear_layers(model, {modifier for modifier, _ in called})
    if problem := _check_matrices_unread(model, idle):
        return problem
    skipped = {variant for layer in idle for variant in variants_of(layer)}
    for base in (each for each in model.modules() if each not in skipped):
        for modifier in (each for each in modifiers if each in base.children()):
            missed = [
                hook
                for hook in modifier._hook_names
                if not _is_applied(model, base, hook, (modifier, hook) in called)
            ]
            if missed and missed[0] not in _HOOKS:
                return (
                    f"{role_of(modifier).variant} has a method {missed[0]}, which is no hook and "
                    f"would never run.{did_you_mean(missed[0], _HOOKS)}"
                )
            if missed:
                return (
                    f"{role_of(modifier).variant} cannot be stacked on {role_of(base).variant}, "
                    f"which leaves out its {missed[0]}. {_HOOK_REQUIREMENTS.get(missed[0], '')}"
                ).strip()
    return None


def _idle_linear_layers(model: GPT, called: Collection[Modifier]) -> list[nn.Module]:
    """Return the layers whose modifiers of --linear were not `called`, as in an idle expert."""
    layers = (each for each in model.modules() if variants_of(each) and each.weight is not None)
    return [layer for layer in layers if not set(modifiers_of(layer)) & set(called)]


def _check_matrices_unread(model: GPT, layers: Sequence[Any]) -> str | None:
    """Return what is wrong if a variant uses the matrix of one of `layers` without calling it."""
    for layer in layers:
        values = layer.weight.detach().clone()
        layer.weight.detach().fill_(math.nan)
        is_read = _logits(model).isnan().any()
        layer.weight.detach().copy_(values)
        if is_read:
            owner = next(role.variant for _, each, role in walk_modules(model) if each is layer)
            return (
                f"--linear cannot reach a layer of {owner}, which uses the layer's weight without "
                "calling it. Call the layer, or `forward_parts` of a FusedLinear."
            )
    return None


def _is_applied(model: GPT, base: nn.Module, hook: str, was_called: bool) -> bool:
    """Return whether `base` uses a modifier's `hook`, given whether a forward pass called it."""
    if hook == "on_update":
        return True  # the trainer calls it
    if hook == "on_weight" and base is model.init:
        return True  # it was called when the weights were initialised
    if hook == "on_mask" and base in set(_attention_modules(model.blocks)):
        return was_called and _propagates_nan(model, "bias", [base])  # it may drop the mask
    return was_called


def check_lr_multipliers(tiny: TinyModel) -> str | None:
    """Return what is wrong if the optimizer ignores the init's per-weight learning rates."""
    multipliers = list(lr_multipliers(tiny.initialised()).values())
    if set(multipliers) <= {1}:
        return None
    base = tiny.registry.stack("optimizer", tiny.config().training.optimizer)[0].name

    def step_sizes(with_multipliers: bool) -> Tensor:
        """Train for one step, and return the norm of each weight's change."""
        model = tiny.randomized()
        before = {weight: weight.detach().clone() for weight in lr_multipliers(model)}
        with nullcontext() if with_multipliers else wrap_method(model.init, "rate", lambda *_: 1):
            tiny.train(Trainer(model, tiny.config(weight_decay=0, optimizer=base), CPU, steps=1))
        return torch.stack([(weight.detach() - was).norm() for weight, was in before.items()])

    expected = step_sizes(with_multipliers=False) * torch.tensor(multipliers)
    with suppress(Exception):
        if torch.allclose(step_sizes(with_multipliers=True), expected, rtol=0.1, atol=1e-6):
            return None
    settings = tiny.config().settings
    return (
        f"--optimizer {base} does not follow the learning rates of --init "
        f"{settings['init']}. Its step must treat each of its param_groups by that group's own "
        "keys, since gptlab splits a group whose weights have different learning rates."
    )


def _describe_failure(model: GPT, error: Exception) -> str:
    """Return a message that names the model's variants and the line that raised `error`."""
    names = [f"{flag(s)} {name}" for s, name in model.variants if name != CORE_OPTIONS[s].default]
    cause = str(error)
    if not isinstance(error, GptlabError):
        frames, torch_folder = (
            traceback.extract_tb(error.__traceback__),
            Path(torch.__file__).parent,
        )
        frame = [
            frame for frame in frames if not Path(frame.filename).is_relative_to(torch_folder)
        ][-1]
        cause = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
    return f"{' with '.join(names)} cannot run. {cause}"


def check_position_used(model: GPT, methods: Sequence[str] = ()) -> str | None:
    """Return what is wrong if a variant ignores the output of the position encoding.

    `methods` are the Position methods to test. The default is those that have an effect.
    """
    scheme = "rotations and biases of --pos" if methods else role_of(model.position).variant
    for method in methods or sorted(_active_position_methods(model)):
        for name, modules in _expected_callers(model, method).items():
            if not _propagates_nan(model, method, modules):
                return (
                    f"{name} ignores {scheme}, and would train without it. It must use the result "
                    f"of context.position.{method}."
                )
    return None


@torch.no_grad()
def _active_position_methods(model: GPT) -> set[str]:
    """Return which of `embed`, `transform` and `bias` do something in the model's Position."""
    spec, position, active = model.spec, model.position, set()
    positions, x = torch.arange(spec.context), torch.zeros(1, spec.context, spec.width)
    q = x.view(1, spec.heads, len(positions), spec.head_size)
    has_effect: dict[str, Callable[[], bool]] = {
        "embed": lambda: Extras().take(position.embed(x, positions)) is not x,
        "transform": lambda: any(
            t is not q for t in Extras().take(position.transform(q, q, positions))
        ),
        "bias": lambda: position.bias(positions, positions) is not None,
    }
    for method in _overridden_position_methods(position):
        try:
            if has_effect[method]():
                active.add(method)
        except Exception:  # it was written for one attention's shapes
            active.add(method)
    return active


def _overridden_position_methods(position: Position) -> list[str]:
    """Return which of `embed`, `transform` and `bias` the class of `position` overrides."""
    methods = "embed", "transform", "bias"
    return [
        method
        for method in methods
        if getattr(type(position), method) is not getattr(Position, method)
    ]


def _expected_callers(model: GPT, method: str) -> dict[str, list[nn.Module]]:
    """Return the modules that should call a Position's `method`, grouped by their variant.

    gptlab's default variants are trusted, unless they are inside a custom block.
    """
    parts = (
        [model.embedding]
        if method == "embed"
        else [*_attention_modules(model.blocks)] or [*model.blocks]
    )
    blocks = {role_of(block).variant for block in model.blocks} - {"", _default_flag("block")}
    users: dict[str, list[nn.Module]] = {}
    for part in parts:
        name = role_of(part).variant
        name = min(blocks, default="") if name == _default_flag("attn") else name
        if name not in ("", _default_flag("embed")):
            users.setdefault(name, []).append(part)
    return users


def _default_flag(slot: str) -> str:
    """Return the flag that selects a slot's default variant, such as `--attn mha`."""
    return f"{flag(slot)} {CORE_OPTIONS[slot].default}"


def _attention_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost attention modules inside `module`."""
    for child in module.children():
        if role_of(child).slot == "attn":
            yield child
        else:
            yield from _attention_modules(child)


def _propagates_nan(model: GPT, method: str, modules: Sequence[nn.Module]) -> bool:
    """Return whether `modules` use the result of a Position's `method`.

    The method is made to return NaN inside them, which reaches the logits even through zeros.
    """
    inside: list[None] = []

    def poisoned(side: int, original: Callable[..., Any], *arguments: Tensor) -> Any:
        """Stand in for the Position method, returning NaN for the argument at index `side`."""
        first, second, *_ = arguments
        if not inside:
            return original(*arguments)
        if method == "bias":
            return torch.full((model.spec.heads, len(first), len(second)), math.nan)
        if method == "embed":
            return first * math.nan
        return tuple(x * math.nan if x is arguments[side] else x for x in (first, second))

    def changes_logits(side: int) -> bool:
        """Return whether a NaN in the queries (`side` 0) or the keys (1) changes the logits."""
        with ExitStack() as stack:
            stack.enter_context(wrap_method(model.position, method, partial(poisoned, side)))
            for module in modules:
                enter = module.register_forward_pre_hook(lambda *_: inside.append(None))
                stack.enter_context(enter)
                stack.enter_context(module.register_forward_hook(lambda *_: inside.pop()))
            return not torch.equal(clean, _logits(model))

    clean = _logits(model)
    if clean.isnan().any():
        raise CannotTellError("The outputs are NaN.")
    try:
        return all(map(changes_logits, (0, 1) if method == "transform" else (0,)))
    except Exception:  # the NaN had an effect, at least
        return True


def _ids(model: GPT) -> Tensor:
    """Return one fixed sequence of token ids, as long as the model's context."""
    return torch.arange(model.spec.context)[None] % model.spec.vocab_size


@torch.no_grad()
def _logits(model: GPT) -> Tensor:
    """Return the model's logits for one fixed sequence, in evaluation mode."""
    return model.eval().logits(_ids(model))
