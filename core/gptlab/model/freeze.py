"""--freeze: leaving some of a model's weights as they start."""

from collections.abc import Iterator, Sequence

from torch import nn

from gptlab.config.choices import Choice
from gptlab.config.resolve import Config
from gptlab.config.schema import CORE_OPTIONS
from gptlab.model.gpt import GPT
from gptlab.model.linear import variants_of
from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.roles import role_of, set_role
from gptlab.support.errors import GptlabError


def freeze(model: GPT, choices: Sequence[Choice]) -> None:
    """Freeze the slots that `choices` name, and each layer that a modifier of --linear freezes."""
    frozen = {weight for choice in choices for weight in weights_named(model, choice)}
    for layer in model.modules():
        if any(m.freezes_layer for variant in variants_of(layer) for m in modifiers_of(variant)):
            frozen.update(layer.parameters(recurse=False))
    frozen = {weight for weight in frozen if weight.requires_grad}
    if not frozen:
        return
    for module in model.modules():  # a tied weight belongs to several
        own = {name: p for name, p in module.named_parameters(recurse=False) if p in frozen}
        set_role(module, frozen_by_run=tuple(own))
        for parameter in own.values():
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise GptlabError(
            "--freeze leaves nothing to train. Name fewer slots, or train only adapters with "
            "--linear lora --freeze all."
        )


def weights_named(model: GPT, choice: Choice) -> list[nn.Parameter]:
    """Return the weights that one part of --freeze, such as attn@0-2, stands for."""
    parts = (part for layer, part in _parts(model) if choice.covers(layer))
    modules = (
        m for part in parts for m, slots in _with_slots(part, {"all"}) if choice.name in slots
    )
    return [weight for module in modules for weight in module.parameters(recurse=False)]


def check_frozen_slots(config: Config) -> None:
    """Raise if a part of --freeze could match nothing in any model of this shape."""
    layers = config.model.layers
    for choice in config.training.frozen_slots():
        if choice.name == "linear" and config.model.linear == CORE_OPTIONS["linear"].default:
            raise GptlabError(
                "--freeze linear is for the weights that a variant of --linear adds, and there is "
                "none. For the layers' own weights, freeze attn+ffn."
            )
        if choice.layers and choice.name != "all" and not CORE_OPTIONS[choice.name].by_layer:
            raise GptlabError(f"--freeze {choice}: it is in no layer, so drop @{choice.layers}.")
        if not any(map(choice.covers, range(layers))):
            raise GptlabError(
                f"--freeze {choice} names no layer: with --layers {layers} they are 0 to "
                f"{layers - 1}."
            )


def _parts(model: GPT) -> Iterator[tuple[int | None, nn.Module]]:
    """Yield each block with its layer's index, and each part outside the blocks with None."""
    yield from enumerate(model.blocks)
    yield from ((None, part) for part in model.children() if part is not model.blocks)


def _with_slots(module: nn.Module, slots: set[str]) -> Iterator[tuple[nn.Module, set[str]]]:
    """Yield `module` and everything inside it, each with the names that would freeze it."""
    slot = role_of(module).slot
    slots = slots | {slot} if slot else slots
    yield module, slots
    for child in module.children():
        # An adapter is what is meant to train when the weights around it are frozen.
        is_adapter = slot == "linear" and isinstance(child, Modifier)
        yield from _with_slots(child, {"linear"} if is_adapter else slots)
