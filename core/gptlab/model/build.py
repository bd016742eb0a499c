"""From a config to a model: filling each slot with its variant and that variant's modifiers."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gptlab.config.choices import parse_choices
from gptlab.config.options import flag, key_of
from gptlab.config.registry import Variant, as_flag, is_modifier
from gptlab.config.resolve import Config
from gptlab.config.schema import MODEL_SLOTS
from gptlab.model.context import Position
from gptlab.model.gpt import GPT, Stack
from gptlab.model.init import Init, initialise
from gptlab.model.modifier import Modifier
from gptlab.model.patching import attach_modifiers, build_only_layers, mark_if_takes_context
from gptlab.model.roles import set_role
from gptlab.model.slots import Spec
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import seed_for

_KINDS: dict[str, type[nn.Module]] = {"pos": Position, "stack": Stack, "init": Init}


def build_model(config: Config, vocab_size: int, only: Collection[int] | None = None) -> GPT:
    """With `only`, the other layers are left empty, which is enough to measure a large model."""
    model = build_uninitialised(config, vocab_size, only)
    initialise(model, model.init, _init_key(config))
    return model


def build_meta_model(config: Config, vocab_size: int) -> GPT:
    """The model's shapes without its memory. An impossible shape fails here, before any work."""
    try:
        with torch.device("meta"), _SkipMetaInit():
            return build_uninitialised(config, vocab_size)
    except (RuntimeError, NotImplementedError):
        # A plugin's constructor may read values, which tensors on the meta device do not have.
        return build_uninitialised(config, vocab_size)


def build_uninitialised(
    config: Config, vocab_size: int, only: Collection[int] | None = None
) -> GPT:
    """A model whose weights are about to be initialised or loaded."""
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
        tie_embeddings=shape.tie_embeddings,
        _builder=builder.fill,
    )
    with torch.random.fork_rng(devices=[]):
        model = GPT(spec)
    model.variants = list(builder.variants)
    return model


def check_choices_built(config: Config, model: GPT) -> None:
    """What was asked for some layers, or on top of a part, must be there in the model."""
    firsts: dict[nn.Module, int] = {}
    pairs = [(firsts.setdefault(block, layer), layer) for layer, block in enumerate(model.blocks)]
    for slot in MODEL_SLOTS:
        for choice in parse_choices(config.settings[slot]):
            for first, layer in pairs:
                if choice.covers(first) != choice.covers(layer):
                    raise GptlabError(
                        f"{flag(slot)} {choice} tells layer {layer} from layer {first}, but they "
                        f"share a block under --stack {config.model.stack}."
                    )
            is_added = choice.layers or is_modifier(config.registry.get(slot, choice.name))
            if is_added and (slot, choice.name) not in model.variants:
                raise GptlabError(
                    f"{flag(slot)} {choice} would change nothing, since --block "
                    f"{config.model.block} never builds it."
                )


def _init_key(config: Config) -> tuple[object, ...]:
    return "init", config.training.seed, config.training.init_salt


class _Builder:
    def __init__(self, config: Config, only: Collection[int] | None) -> None:
        self.config, self.only = config, only
        self.variants: dict[tuple[str, str], None] = {}
        self._init: Any = None
        self._open = [""]
        self._built: Counter[tuple[object, ...]] = Counter()
        self._stacks: dict[tuple[nn.Module, str], list[Variant]] = {}

    def fill(self, slot: str, name: str | None, spec: Spec) -> nn.Module:
        slot = key_of(slot)
        value = name or self.config.settings[slot]
        layer = spec.layer if spec.layer < spec.layers else None
        base, *chosen = self.config.registry.stack(slot, value, layer)
        is_inner = self._open[-1] == slot  # of a variant that wraps it
        module: nn.Module = self._build(base, spec, slot, spec.layer)
        wanted = _KINDS.get(slot, nn.Module)
        if not isinstance(module, wanted):
            raise GptlabError(f"{as_flag(base)} must build a {wanted.__name__}, not {module!r}.")
        if isinstance(module, Modifier):
            raise GptlabError(f"{as_flag(base)} is a Modifier, so give Variant the class itself.")
        if slot == "ffn":
            mark_if_takes_context(module)
        if isinstance(module, Stack) and self.only is not None:
            build_only_layers(module, self.only)
        if (module, value) not in self._stacks:
            self._stacks[module, value] = chosen
            self._modify(module, slot, chosen, spec, is_inner)
        elif self._stacks[module, value] != chosen:
            raise GptlabError(
                f"{flag(slot)} {value} cannot differ by layer, since {base.name} is one module "
                "that the layers share."
            )
        self._init = module if slot == "init" and not is_inner else self._init
        return set_role(module, slot=slot, layer=spec.layer, variant=as_flag(base))

    def _modify(
        self, module: nn.Module, slot: str, chosen: list[Variant], spec: Spec, is_inner: bool
    ) -> None:
        modifiers = {
            v.name: set_role(self._build(v, spec, slot, spec.layer, v.name), variant=as_flag(v))
            for v in chosen
        }
        if self._init and not is_inner and (own := self._init.modifier(slot, spec)):
            modifiers["init"] = set_role(own, variant=f"--init {self.config.model.init}")
        if modifiers:
            attach_modifiers(module, slot, modifiers)

    def _build(self, variant: Variant, spec: Spec, *site: object) -> Any:
        self.variants[variant.slot, variant.name] = None
        self._built[site] += 1
        # Whatever a constructor draws for itself is keyed too, and disturbs no other part.
        with torch.random.fork_rng(devices=[]):
            key = seed_for(*_init_key(self.config), *site, self._built[site])
            torch.default_generator.manual_seed(key)
            self._open.append(variant.slot)
            try:
                return self.config.build(variant.slot, spec, variant.name)
            finally:
                self._open.pop()


class _SkipMetaInit(TorchFunctionMode):
    """A meta tensor has no values, yet drawing them takes milliseconds and imports the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
