"""The only code that replaces methods on module instances.

A modifier must work on any variant of its slot, including a user's module that knows nothing of
modifiers. It cannot be a wrapper module, since that would rename the weights inside: initial values
and --init-from go by those names. So the modifier becomes a child of the module, and the module's
`forward` is replaced by one that calls `on_input` and `on_output` around it.

The other hooks are called where they apply: `on_qkv`, `on_scores` and `on_heads` in attention.py,
`on_mask` in mask.py, `on_matrix` in linear.py, `on_prediction` in gpt.py and `on_weight` in
init.py. A module that has no modifiers is not patched, so plain GPT-2 runs exactly as it reads.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from gptlab.model.attention import Attention
from gptlab.model.context import AttentionModifiers, Context, Position
from gptlab.model.gpt import GPT, Stack, TensorFunction
from gptlab.model.mask import MaskedPosition, attend_in_bands
from gptlab.model.modifier import Modifier
from gptlab.model.roles import role_of
from gptlab.model.slots import Extras, Output, Spec

Method = Callable[..., Any]
OWN_METRIC = "\0"
"""What begins the name of a metric that is meant for `on_update`, and not for the log."""


def attach_modifiers(module: nn.Module, slot: str, named: Mapping[str, Modifier]) -> None:
    """Make the `named` modifiers children of `module`, and patch it so that their hooks run."""
    for name, modifier in named.items():
        while hasattr(module, f"with_{name}"):  # its builder has already attached this modifier
            name += "_again"
        module.add_module(f"with_{name}", modifier)
    modifiers = tuple(named.values())
    forward: Method = module.forward
    if slot == "attn":
        forward = _attention_forward(module, modifiers)
    elif not _with_hook(modifiers, "on_input") and not _with_hook(modifiers, "on_output"):
        return
    elif slot == "ffn" and not getattr(module, "_takes_context", False):
        forward = partial(_call_without_context, forward)
        vars(module)["_takes_context"] = True  # for the modifiers' sake
    vars(module)["forward"] = partial(_call_with_modifiers, forward, modifiers)
    vars(module)["_is_patched"] = True


def mark_if_takes_context(ffn: nn.Module) -> None:
    """Tell `Context.call` to pass the context to a feed-forward whose `forward` has that name."""
    if "context" in inspect.signature(ffn.forward).parameters:
        vars(ffn)["_takes_context"] = True


def pass_input_to_recurrences(attention: nn.Module) -> None:
    """Put an attention's input in `context.layer_input`, if it has a recurrence to read that."""
    inner = (each for each in attention.modules() if isinstance(each, Attention))
    if any(_overrides(each, "remember_and_attend") for each in inner):
        replace_method(attention, "forward", partial(_call_with_layer_input, attention.forward))


def _call_with_layer_input(forward: Method, x: Tensor, context: Context) -> Any:
    return forward(x, dataclasses.replace(context, layer_input=x))


def _with_hook(modifiers: Sequence[Modifier], hook: str) -> list[Modifier]:
    """Return the modifiers that override the method named `hook`."""
    return [modifier for modifier in modifiers if hook in modifier._hook_names]


def _call_with_modifiers(
    forward: Method, modifiers: Sequence[Modifier], x: Tensor, *args: Any, **kwargs: Any
) -> Output[Tensor]:
    """Run each modifier's `on_input`, then `forward`, then each modifier's `on_output`."""
    extras = Extras()
    context = args[0] if args else kwargs.get("context")
    for modifier in modifiers:
        x = extras.take(modifier.on_input(x, context))
    y = extras.take(forward(x, *args, **kwargs))
    for modifier in modifiers:
        y = extras.take(modifier.on_output(y, x, context))
    return extras.attach(y)


def _call_without_context(forward: Method, x: Tensor, context: Context | None = None) -> Any:
    """Call a feed-forward's `forward` on `x` alone, dropping the context."""
    return forward(x)


def _attention_forward(module: nn.Module, modifiers: Sequence[Modifier]) -> Method:
    """Return a `forward` for an attention that passes its modifiers along inside the context."""
    attentions = [inner for inner in module.modules() if isinstance(inner, Attention)]
    reach = _enable_bands(attentions, modifiers)
    # Attention.forward calls on_heads, but a forward of the user's own does not.
    patch_heads = type(module).forward is not Attention.forward
    patch_heads = patch_heads and bool(_with_hook(modifiers, "on_heads"))
    if patch_heads:
        for attention in attentions:
            _patch_attend(attention)
    return partial(_call_attention, module.forward, modifiers, reach, patch_heads)


def _enable_bands(attentions: Sequence[Attention], modifiers: Sequence[Modifier]) -> int | None:
    """Patch attentions to skip the keys that a mask hides. Return that mask's reach, or None."""
    reach = _shortest(*(modifier.reach for modifier in modifiers))
    # A subclass's own `attend` may count on having every key since the first.
    if any(_overrides(each, "attend", "remember_and_attend") for each in attentions):
        return None
    for attention in attentions:
        if reach:
            _patch_attend(attention)
        sees_all_scores = bool(_with_hook(modifiers, "on_scores"))
        attention._reach = None if sees_all_scores else _shortest(attention._reach, reach)
    return reach


def _patch_attend(attention: Attention) -> None:
    """Route the attention's `attend`, or its recurrent replacement, through `_call_attend`."""
    name = "remember_and_attend" if _overrides(attention, "remember_and_attend") else "attend"
    vars(attention).setdefault(name, partial(_call_attend, getattr(attention, name)))


def _overrides(attention: Attention, *methods: str) -> bool:
    """Return whether the attention's class overrides any of these methods of `Attention`."""
    return any(getattr(type(attention), name) is not getattr(Attention, name) for name in methods)


def _shortest(*reaches: int | None) -> int | None:
    """Return the smallest of the reaches, where None means no limit."""
    limits = [reach for reach in reaches if reach]
    return min(limits) if limits else None


def _call_attention(
    forward: Method,
    modifiers: Sequence[Modifier],
    reach: int | None,
    patch_heads: bool,
    x: Tensor,
    context: Context,
) -> Any:
    """Call an attention's `forward` with a context that holds its modifiers and their masks."""
    outer = context._modifiers  # not empty if this attention is inside another

    def bound(hook: str) -> tuple[tuple[Modifier, Tensor], ...]:
        """Pair each modifier that overrides `hook` with this attention's input."""
        return tuple((modifier, x) for modifier in _with_hook(modifiers, hook))

    on_heads = bound("on_heads") + outer.on_heads + outer.after_attend
    in_attend = patch_heads or bool(outer.after_attend)
    active = AttentionModifiers(
        on_qkv=bound("on_qkv") + outer.on_qkv,
        on_scores=bound("on_scores") + outer.on_scores,
        on_heads=() if in_attend else on_heads,
        after_attend=on_heads if in_attend else (),
        reach=_shortest(outer.reach, reach),
    )
    position: Any = context.position
    if masking := _with_hook(modifiers, "on_mask"):
        position = MaskedPosition(context, masking)
    return forward(x, dataclasses.replace(context, position=position, _modifiers=active))


def _call_attend(attend: Method, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Any:
    """Run `attend` in bands, and then any `on_heads` that the attention's `forward` would miss."""
    extras = Extras()
    y = extras.take(attend_in_bands(attend, q, k, v, context))
    for modifier, x in context._modifiers.after_attend:
        y = extras.take(modifier.on_heads(y, x, context))
    return extras.attach(y)


def updated_modules(model: nn.Module) -> list[Any]:
    """Return the model's modules that have an `on_update`, apart from a teacher's."""
    modules = (each for each in model.modules() if not role_of(each).is_borrowed)
    return [each for each in modules if hasattr(type(each), "on_update")]


def own_metric(owner: int, name: str) -> str:
    """Return the name under which a metric of one of the `updated_modules` is passed along."""
    return OWN_METRIC.join(["", str(owner), name, ""])


def label_own_metrics(model: nn.Module) -> None:
    """Make each module that has an `on_update` label its metrics, so that it gets them back.

    By name alone, they would be averaged with those of any other such module in the block.
    """
    for owner, module in enumerate(updated_modules(model)):
        methods = ["embed", "transform", "bias"] if isinstance(module, Position) else ["forward"]
        for name in (*methods, *getattr(module, "_hook_names", ())):
            replace_method(module, name, partial(_call_and_label, getattr(module, name), owner))


def _call_and_label(method: Method, owner: int, *args: Any, **kwargs: Any) -> Any:
    """Call `method`, and add a labelled copy of each metric. Keep one named `_...` from the log."""
    result = method(*args, **kwargs)
    if not isinstance(result, Output):
        return result
    logged = {name: value for name, value in result.metrics.items() if not name.startswith("_")}
    own = {own_metric(owner, name): value for name, value in result.metrics.items()}
    return Output(result.value, result.losses, logged | own)


def replace_method(module: nn.Module, name: str, method: Method) -> None:
    """Make `method` what a call of this one module's method `name` runs."""
    vars(module)[name] = method


def build_only_layers(stack: Stack, layers: Collection[int]) -> None:
    """Make `stack` leave all other layers empty, so that a large model can be measured cheaply."""
    build_block = stack.build_block

    def build_if_wanted(spec: Spec) -> nn.Module:
        """Build the block of a layer that was asked for, and an empty one for any other."""
        return build_block(spec) if spec.layer in layers else _EmptyBlock()

    vars(stack)["build_block"] = build_if_wanted


class _EmptyBlock(nn.Module):
    def forward(self, x: Any, context: object) -> Any:
        return x


@contextmanager
def wrap_method(module: nn.Module, name: str, wrapper: Method) -> Iterator[None]:
    """Temporarily send each call of the module's method `name` to `wrapper(method, *args)`."""
    earlier_patch = vars(module).get(name)
    vars(module)[name] = partial(wrapper, getattr(module, name))
    try:
        yield
    finally:
        del vars(module)[name]
        if earlier_patch:
            vars(module)[name] = earlier_patch


@contextmanager
def wrap_layers(
    model: GPT, wrapper: Callable[[int, TensorFunction, Tensor], Tensor]
) -> Iterator[None]:
    """Temporarily run each layer of the model as `wrapper(index, layer, x)`.

    A forward hook on the blocks could not tell apart layers that share one block.
    """

    def wrap(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the stack's arguments, with each layer's function passed through `wrapper`."""
        x, context, layers = args
        return x, context, [partial(wrapper, index, layer) for index, layer in enumerate(layers)]

    with model.stack.register_forward_pre_hook(wrap):
        yield
