"""Building a model from a config: each slot is filled with its variant and its modifiers."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gptlab.config.choices import parse_choices
from gptlab.config.options import flag, format_value, key_of
from gptlab.config.registry import Variant, as_flag, is_modifier, options_for
from gptlab.config.resolve import Config
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS
from gptlab.model.context import Position
from gptlab.model.freeze import check_frozen_slots, freeze
from gptlab.model.gpt import GPT, Stack
from gptlab.model.init import Init, initialise
from gptlab.model.kept import Kept, find_kept, other_random_numbers
from gptlab.model.linear import fill_linear_layers
from gptlab.model.modifier import Modifier
from gptlab.model.patching import (
    attach_modifiers,
    build_only_layers,
    label_own_metrics,
    mark_if_takes_context,
    pass_input_to_recurrences,
)
from gptlab.model.roles import SliceKey, parameter_slices, set_role
from gptlab.model.slots import Spec
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import seed_for

_REQUIRED_BASES: dict[str, type[nn.Module]] = {"pos": Position, "stack": Stack, "init": Init}
_SIZE_OVERFLOW = "calculation overflowed|multiplication overflow|Overflow when"
"""torch has no class for these errors, so they are known by their messages."""


def build_model(config: Config, vocab_size: int, only: Collection[int] | None = None) -> GPT:
    """Build the configured model, with initialised weights.

    Given `only`, just those layers are built, which is enough to measure a large model.
    """
    model, kept = _build_and_find_kept(config, vocab_size, only)
    partly_loaded = [
        (piece.values, piece.values.clone(), mask)
        for piece in (parameter_slices(model) if kept else ())
        if piece.key in kept and (mask := kept[piece.key].mask) is not None
    ]
    whole = {key for key, each in kept.items() if each.mask is None}
    initialise(model, model.init, _init_key(config), skipped=whole)
    for values, loaded, mask in partly_loaded:
        values[mask] = loaded[mask]
    return model


def kept_weights(config: Config, vocab_size: int) -> dict[SliceKey, Kept]:
    """Return the weights that the config's plugins freeze or load."""
    return _build_and_find_kept(config, vocab_size)[1] if config.has_plugins else {}


def _build_and_find_kept(
    config: Config, vocab_size: int, only: Collection[int] | None = None
) -> tuple[GPT, dict[SliceKey, Kept]]:
    """Build the model without running its init, and find the weights that the init must skip."""
    if not config.has_plugins:
        return build_uninitialised(config, vocab_size, only), {}
    with other_random_numbers():
        other_seed = config.but(init_salt=config.training.init_salt + 1)
        other = build_uninitialised(other_seed, vocab_size, only)
    model, registry = build_uninitialised(config, vocab_size, only), config.registry
    builtins = {as_flag(each) for each in registry if registry.origin(each).name == "gptlab"}
    return model, find_kept(model, other, builtins)


def build_meta_model(config: Config, vocab_size: int | None = None) -> GPT:
    """Build the model on the meta device, which gives its shapes without using memory.

    Leave out `vocab_size` if any will do.
    """
    if vocab_size is None:
        try:
            return build_meta_model(config, vocab_size=2)
        except Exception:
            if not config.vocab_size:
                raise
        vocab_size = config.vocab_size  # a plugin that loads weights may need the true size
    try:
        with torch.device("meta"), _SkipMetaInit():
            return build_uninitialised(config, vocab_size)
    except (RuntimeError, NotImplementedError):
        # A plugin's constructor may read values, which tensors on the meta device do not have.
        return build_uninitialised(config, vocab_size)


def build_uninitialised(
    config: Config, vocab_size: int, only: Collection[int] | None = None
) -> GPT:
    """Build the model without running its init, for weights that are about to be set or loaded."""
    shape, builder = config.model, _Builder(config, only)
    spec = Spec(
        vocab_size=vocab_size,
        layers=shape.layers,
        heads=shape.heads,
        width=shape.width,
        context=shape.context,
        dropout=shape.dropout,
        bias=shape.bias,
        qkv_bias=bool(shape.qkv_bias),
        qk_norm=shape.qk_norm,
        layer=shape.layers,
        ffn_width=shape.ffn_width,
        norm_eps=shape.norm_eps,
        tie_embeddings=shape.tie_embeddings,
        init_std=shape.init_std,
        end_of_text=config.end_of_text and config.end_of_text % vocab_size,
        optimizer=config.registry.stack("optimizer", config.training.optimizer)[0].name,
        _builder=builder.fill,
    )
    with torch.random.fork_rng(devices=[]):
        model = GPT(spec)
    if shape.linear != CORE_OPTIONS["linear"].default:
        fill_linear_layers(model, spec, builder.changes_linear)
    freeze(model, config.training.frozen_slots())
    label_own_metrics(model)
    model.variants = list(builder.variants)
    return model


def with_longer_context(model: GPT, config: Config, context: int) -> GPT | None:
    """Return the model of `config`, or if `context` is longer than its own, a copy for that.

    Return None if its weights do not allow the length, as learned positions do not.
    """
    if context <= config.model.context:
        return model
    weights, vocab_size = model.state_dict(), model.spec.vocab_size
    longer = config.but(**config.settings | {"context": context})
    longer = longer.with_vocabulary(vocab_size, model.spec.end_of_text)
    wanted = build_meta_model(longer, vocab_size).state_dict()
    if {k: v.shape for k, v in wanted.items()} != {k: v.shape for k, v in weights.items()}:
        return None
    copy = build_uninitialised(longer, vocab_size).to(model.device)
    copy.load_state_dict(weights)
    copy.clock = model.clock
    return copy


def check_choices_built(config: Config, model: GPT) -> None:
    """Raise if a modifier or a per-layer choice in the config did not take effect in `model`."""
    blocks = list(model.blocks)
    check_frozen_slots(config)
    for slot in MODEL_SLOTS:
        for choice in parse_choices(config.settings[slot]):
            for layer, block in enumerate(blocks):
                first = blocks.index(block)  # the first layer that runs this block
                if choice.covers(first) != choice.covers(layer):
                    raise GptlabError(
                        f"{flag(slot)} {choice} differs between layers {first} and {layer}, but "
                        f"they share a block under --stack {config.model.stack}."
                    )
            is_added = choice.layers or is_modifier(config.registry.get(slot, choice.name))
            if is_added and (slot, choice.name) not in model.variants:
                raise GptlabError(
                    f"{flag(slot)} {choice} would change nothing, since --block "
                    f"{config.model.block} never builds it."
                )


def _init_key(config: Config) -> tuple[object, ...]:
    """Return the values from which the seeds of this run's initial weights are derived."""
    return "init", config.training.seed, config.training.init_salt


class _Builder:
    """Builds the module for each slot that a model's constructors ask for with `spec.build`."""

    def __init__(self, config: Config, only: Collection[int] | None) -> None:
        self.config, self.only = config, only
        self.variants: dict[tuple[str, str], None] = {}
        """The slot and name of each variant built so far, as an ordered set."""
        self._init: Any = None
        self._slot_stack = [""]
        """The slots whose constructors are running, outermost first."""
        self._builds_at_site: Counter[tuple[object, ...]] = Counter()
        self._modifiers_chosen: dict[tuple[nn.Module, str], list[Variant]] = {}

    def fill(self, slot: str, name: str | None, spec: Spec) -> nn.Module:
        """Build the variant for `slot`, `name` or else the config's, and attach its modifiers."""
        slot = key_of(slot)
        value = name or self.config.settings[slot]
        layer = spec.layer if spec.layer < spec.layers else None
        base, *modifier_variants = self.config.registry.stack(slot, value, layer)
        is_inner = self._slot_stack[-1] == slot  # a variant of the same slot is wrapping this one
        module: nn.Module = self._build(base, spec, slot, spec.layer)
        required = _REQUIRED_BASES.get(slot, nn.Module)
        if not isinstance(module, required):
            raise GptlabError(f"{as_flag(base)} must build a {required.__name__}, not {module!r}.")
        if isinstance(module, Modifier):
            raise GptlabError(f"{as_flag(base)} is a Modifier, so give Variant the class itself.")
        if slot == "ffn":
            mark_if_takes_context(module)
        if slot == "attn":
            pass_input_to_recurrences(module)
        if isinstance(module, Stack) and self.only is not None:
            build_only_layers(module, self.only)
        if (module, value) not in self._modifiers_chosen:
            self._modifiers_chosen[module, value] = modifier_variants
            self._add_modifiers(module, slot, modifier_variants, spec, is_inner)
        elif self._modifiers_chosen[module, value] != modifier_variants:
            raise GptlabError(
                f"{flag(slot)} {value} cannot differ by layer, since {base.name} is one module "
                "that the layers share."
            )
        if slot == "init" and not is_inner:
            self._init = module
        return set_role(module, slot=slot, layer=spec.layer, variant=as_flag(base))

    def changes_linear(self, layer: int | None) -> bool:
        """Return whether --linear selects anything but the plain linear layer in `layer`."""
        stack = self.config.registry.stack("linear", self.config.model.linear, layer)
        return [variant.name for variant in stack] != [CORE_OPTIONS["linear"].default]

    def _add_modifiers(
        self,
        module: nn.Module,
        slot: str,
        modifier_variants: list[Variant],
        spec: Spec,
        is_inner: bool,
    ) -> None:
        """Build the chosen modifiers and any that the init asks for, and attach them."""
        modifiers = {}
        for variant in modifier_variants:
            modifier = self._build(variant, spec, slot, spec.layer, variant.name)
            modifiers[variant.name] = set_role(modifier, variant=as_flag(variant))
        from_init = self._init.modifier(slot, spec) if self._init and not is_inner else None
        if from_init:
            modifiers["init"] = set_role(from_init, variant=f"--init {self.config.model.init}")
        if modifiers:
            attach_modifiers(module, slot, modifiers)

    def _build(self, variant: Variant, spec: Spec, *site: object) -> Any:
        """Call a variant's builder, with torch's generator seeded by its `site` in the model."""
        self.variants[variant.slot, variant.name] = None
        self._builds_at_site[site] += 1
        # A constructor's own random numbers then depend on no other part of the model.
        with torch.random.fork_rng(devices=[]):
            key = seed_for(*_init_key(self.config), *site, self._builds_at_site[site])
            torch.default_generator.manual_seed(key)
            self._slot_stack.append(variant.slot)
            try:
                return self.config.build(variant.slot, spec, variant.name)
            except (RuntimeError, TypeError, ValueError) as error:
                if not re.search(_SIZE_OVERFLOW, str(error)):
                    raise
                raise self._too_large_error(variant) from error
            finally:
                self._slot_stack.pop()

    def _too_large_error(self, variant: Variant) -> GptlabError:
        """Return the error for a variant that asks for a tensor whose size overflows 64 bits."""
        keys = [option.key for option in options_for(variant) if option.key in self.config.given]
        values = [f"{flag(key)} {format_value(self.config.given[key])}" for key in keys]
        return GptlabError(
            f"{as_flag(variant)} needs a tensor too large for any memory. "
            f"Lower {' or '.join(values) or 'its options or the size of the model'}."
        )


class _SkipMetaInit(TorchFunctionMode):
    """A mode in which `nn.init.normal_` does nothing to tensors on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A meta tensor has no values, yet drawing them takes milliseconds and imports the compiler.
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
