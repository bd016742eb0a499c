"""--init-from: a run's first weights, and the loss of the model that they come from."""

from contextlib import suppress

from gptlab.config.registry import options_for
from gptlab.config.resolve import Config
from gptlab.model.build import build_meta_model, build_model, with_longer_context
from gptlab.model.gpt import GPT
from gptlab.model.linear import merge_linear_layers
from gptlab.model.transfer import conversions, transfer_weights
from gptlab.storage.sources import load_model, open_source
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint
from gptlab.training.machine import Machine
from gptlab.training.memory import explain_out_of_memory
from gptlab.training.prepared import PreparedRun
from gptlab.training.validation import validation_loss


def initial_model(prepared: PreparedRun, machine: Machine, init_from: str | None) -> GPT:
    """Build a run's model on its device, with random weights or those of `init_from`."""
    config = prepared.config
    with explain_out_of_memory(config, machine):
        model = build_model(config, prepared.corpus.vocab_size)
        if init_from:
            source = open_source(init_from, config.registry)
            trained = load_model(source)
            # A conversion reads plain matrices, and would miss what an adapter has learnt.
            is_converted = bool(conversions(trained, model))
            if is_converted or _linear_settings(source.config) != _linear_settings(config):
                with suppress(GptlabError):  # `transfer_weights` then names what is left behind
                    merge_linear_layers(trained)
            transfer_weights(trained, model)
        return model.to(machine.device)


def _linear_settings(config: Config) -> list[object]:
    """Return the value of --linear, and those of its variants' options."""
    variants = (variant for variant in config.variants if variant.slot == "linear")
    keys = ["linear", *(option.key for variant in variants for option in options_for(variant))]
    return [config.settings[key] for key in keys]


def conversion_fingerprint(prepared: PreparedRun, init_from: str) -> dict[str, str]:
    """Return a fingerprint of the variants that convert the weights of `init_from`, if any do.

    It keeps a study from reusing a stored run in which they were drawn at random.
    """
    source = open_source(init_from, prepared.config.registry)
    trained = build_meta_model(source.config, source.vocab_size)
    model = build_meta_model(prepared.config, prepared.corpus.vocab_size)
    variants = sorted({variant for variant, _ in conversions(trained, model)})
    return {"conversions": fingerprint(variants)} if variants else {}


def source_loss(prepared: PreparedRun, machine: Machine) -> float | None:
    """Return the loss of the model of --init-from on the run's validation data, if it has one."""
    config = prepared.config
    assert config.training.init_from
    source = open_source(config.training.init_from, config.registry)
    model = with_longer_context(load_model(source), source.config, config.model.context)
    return validation_loss(model.to(machine.device), prepared, machine) if model else None
