"""Matching a run's variants to one of transformers' models, and converting its weights."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from gptlab import FusedLinear, GptlabError
from gptlab.config import CORE_OPTIONS, MODEL_SLOTS, Architecture, Config, flag, format_value
from gptlab.model import modifiers_of, role_of
from gptlab.storage import HEAD, weights_of

Settings = Mapping[str, Any]

_TRAINING_ONLY_SLOTS = ("loss", "init")
"""The slots that change how a model is trained, but not what it computes."""
_GPT2_VALUES = {
    key: [option.default]
    for key, option in CORE_OPTIONS.items()
    if option.slot in MODEL_SLOTS and option.slot not in (*_TRAINING_ONLY_SLOTS, "linear")
}
"""The values that each slot may have, unless an architecture lists others. --linear is merged."""


def match_architecture(config: Config) -> Architecture:
    """Return the model of transformers that a run's settings equal, and raise if none does."""
    lines = ["transformers has no such model."]
    for architecture in config.registry.architectures.values():
        mismatches = _describe_mismatches(architecture, config.settings)
        if not mismatches:
            return architecture
        lines.append(f"  As {architecture.name}: {'; '.join(mismatches)}.")
    raise GptlabError("\n".join(lines))


def _describe_mismatches(architecture: Architecture, settings: Settings) -> list[str]:
    """Return a phrase for each setting that transformers' `architecture` cannot reproduce."""
    return [
        f"{flag(key)} {format_value(settings[key])} would have to be "
        f"{' or '.join(map(format_value, allowed))}"
        for key, allowed in {**_GPT2_VALUES, **architecture.variants}.items()
        if key in settings and settings[key] not in allowed
    ] + architecture.mismatches(settings)


def check_no_modifiers(model: nn.Module) -> None:
    """Raise if a top-level part of the model has a modifier, which transformers cannot run."""
    # An init such as mup adds modifiers to other slots, and no setting shows those.
    for name, part in model.named_children():
        if name in _TRAINING_ONLY_SLOTS:
            continue
        if modifiers := modifiers_of(part):
            raise GptlabError(
                f"transformers has no such model.\n  {role_of(modifiers[0]).variant} changes what "
                "the model computes, and not only its initial weights."
            )


def convert(
    architecture: Architecture, settings: Settings, model: nn.Module
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Convert a run's settings and weights to transformers' config and state dict."""
    weights = weights_of(model)
    config = {
        "model_type": architecture.model_type,
        "vocab_size": len(weights["embedding.weight"]),
        "dtype": "float32",
        **{key: values[0] for key, values in architecture.fixed.items()},
        **{theirs: settings[ours] for ours, theirs in architecture.config_keys.items()},
        **architecture.write_config(settings, weights),
    }
    state_dict = {} if settings["tie_embeddings"] else {f"{HEAD}.weight": weights["head.weight"]}
    for ours, theirs in architecture.module_names(settings).items():
        module, weight = model.get_submodule(ours), weights[f"{ours}.weight"]
        tensors = {"weight": weight}
        if architecture.has_bias(config, theirs[0]):
            tensors["bias"] = weights.get(f"{ours}.bias", torch.zeros(len(weight)))
        rows = [len(weight)] if len(theirs) == 1 else [*cast(FusedLinear, module).parts.values()]
        for kind, tensor in tensors.items():
            for name, part in zip(theirs, tensor.split(rows), strict=True):
                stored = architecture.to_stored(name, part)
                state_dict[f"{architecture.prefix}{name}.{kind}"] = stored.clone()
    return config, state_dict
