"""Building a run's config from its protocol, its experiment, --init-from and the user's flags."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from gptlab.config.changes import labels_for
from gptlab.config.options import flag, format_value, keys_of, with_derived
from gptlab.config.registry import Registry, options_for
from gptlab.config.resolve import Config, Overrides, merge, parse_overrides
from gptlab.config.schema import CORE_OPTIONS, MODEL_SLOTS, DataConfig, MachineConfig, OutputConfig
from gptlab.data.task_batches import task_settings
from gptlab.plugins.load import resolve_all
from gptlab.storage.sources import ModelSource, RunSource, open_source
from gptlab.support.errors import GptlabError

_TASK_SIZE_KEYS = "context", "vocab_size", "eval_tokens"
_TEXT_KEYS = [
    key
    for key in (*keys_of(DataConfig), "sampler", "mix", "epochs")
    if key not in ("task", *_TASK_SIZE_KEYS)
]


def configure(
    experiment: str,
    experiment_overrides: Sequence[Overrides],
    user_overrides: Sequence[Overrides],
    registry: Registry,
    may_be_unused: Collection[str] = (),
) -> Config:
    """Resolve the settings of the named experiment, and the user's, into a labelled Config.

    `user_overrides` come from a TOML file, the flags or a study's arm. Later ones win.
    """
    registry.announce()
    given = merge(
        parse_overrides(each, registry) for each in [*experiment_overrides, *user_overrides]
    )
    if protocol := given.get("protocol"):
        experiment_overrides = [*registry.protocol(protocol).overrides, *experiment_overrides]
    experiment_overrides = _with_task(experiment_overrides, user_overrides, registry)
    overrides, run_registry = _with_inherited([*experiment_overrides, *user_overrides], registry)
    config = resolve_all(overrides, run_registry, may_be_unused)
    if config.training.init_from and (suited := _suited_to_source(config)):
        config = resolve_all([suited, *overrides], run_registry, may_be_unused)
    config.labels = labels_for(config, experiment, experiment_overrides)
    if experiment == "baseline" and config.training.init_from and not given.get("data"):
        # Training a run for longer keeps the name of its experiment.
        source = open_source(config.training.init_from, registry)
        if isinstance(source, RunSource) and source.record.experiment != experiment:
            config.labels = labels_for(config, source.record.experiment, [source.config.settings])
    return config


def _with_task(
    experiment: Sequence[Overrides], user: Sequence[Overrides], registry: Registry
) -> Sequence[Overrides]:
    """Return the settings of a protocol and an experiment, on top of those of --task, if any.

    The ones that describe text are left out.
    """
    own = [parse_overrides(each, registry) for each in experiment]
    typed = merge(parse_overrides(each, registry) for each in user)
    given = merge([*own, typed])
    if not (task := given.get("task")):
        return experiment
    if for_text := [flag(key) for key in _TEXT_KEYS if typed.get(key) not in (None, False)]:
        raise GptlabError(f"--task {task} takes the place of text, so drop {for_text[0]}.")
    settings = task_settings(registry.stack("task", task)[0])
    if given.get("init_from"):  # the rest suits a new model
        settings = {key: settings[key] for key in settings.keys() & {"context", "data"}}
    for index, each in enumerate(own):
        left_out = _TEXT_KEYS if "task" in each else {*_TEXT_KEYS, *_TASK_SIZE_KEYS}
        if "task" in typed or "task" in merge(own[index:]):
            own[index] = {key: value for key, value in each.items() if key not in left_out}
    return [settings, *own]


def _with_inherited(
    overrides: Sequence[Overrides], registry: Registry
) -> tuple[Sequence[Overrides], Registry]:
    """Insert the settings of the --init-from model among `overrides`, if one of them names it.

    Also return the registry in which variants' names mean what they did for that model.
    """
    parsed = [parse_overrides(each, registry) for each in overrides]
    index = max((i for i, each in enumerate(parsed) if "init_from" in each), default=None)
    if index is None or not parsed[index]["init_from"]:
        return overrides, registry
    source = open_source(parsed[index]["init_from"], registry)
    task = merge(parsed).get("task")
    has_tokenizer = source.tokenizer() is not None and not task

    fixed = _inherited(source, "fixed")
    if has_tokenizer:
        fixed |= _inherited(source, "vocabulary")
    for later in parsed[index:]:
        for key, value in fixed.items():
            if later.get(key, value) != value:
                raise GptlabError(
                    f"{flag(key)} {format_value(later[key])} conflicts with --init-from, which "
                    f"decides it ({format_value(value)}). Leave that setting out."
                )
    shape = fixed | _inherited(source, "shape")
    shape |= {key: value for key, value in source.defaults.items() if key in shape}
    if not has_tokenizer:
        shape["vocab_size"] = source.vocab_size
    if task:  # whose difficulty this sets
        del shape["context"]

    if isinstance(source, RunSource) and not (merge(parsed).get("data") or task):
        defaults = _settings_to_train_longer(source)
        # An experiment for the user's own text sets `data` to None, which would hide the run's.
        overrides = [{key: each[key] for key in each if key != "data"} for each in parsed]
    else:
        defaults = _variant_settings(source) | dict(source.defaults)
    # An experiment may swap a variant or set the learning rate, but the weights decide the shape.
    return [defaults, *overrides[:index], shape, *overrides[index:]], source.config.registry


def _suited_to_source(config: Config) -> dict[str, Any]:
    """Return the defaults that the config's variants take from the model of --init-from."""
    assert config.training.init_from
    source = open_source(config.training.init_from, config.registry)
    settings = SimpleNamespace(**source.config.settings)
    options = (option for variant in config.variants for option in options_for(variant))
    values = {each.key: each.from_source(settings) for each in options if each.from_source}
    return {key: value for key, value in values.items() if value is not None}


def _inherited(source: ModelSource, kind: str) -> dict[str, Any]:
    """Return a trained model's values for the settings whose `Option.inherit` is `kind`."""
    keys = [key for key, option in CORE_OPTIONS.items() if option.inherit == kind]
    return {key: source.config.settings[key] for key in keys}


def _variant_settings(source: ModelSource) -> dict[str, Any]:
    """Return the settings that choose a trained model's variants, and those variants' options."""
    options = [option for option in CORE_OPTIONS.values() if option.slot in MODEL_SLOTS]
    for variant in source.config.variants:
        if variant.slot in MODEL_SLOTS:
            options += options_for(variant)
    return {option.key: source.config.settings[option.key] for option in options}


def _settings_to_train_longer(source: RunSource) -> dict[str, Any]:
    """Return a run's model, data and training settings, with the next seed for new batches."""
    config = source.config
    loaded = {origin.name for _, origin in config.registry.formats.values()}
    missing = [name for name in source.folder.read_data_files().readers if name not in loaded]
    if missing:
        raise GptlabError(
            f"The plugin {missing[0]} read the text of {source.name}. Add its --plugin."
        )
    not_inherited = {*keys_of(MachineConfig), *keys_of(OutputConfig), "eval_every", "protocol"}

    def is_derived(key: str) -> bool:
        """Return whether the setting only follows from others, so that flags should change it."""
        option, settings = config.registry.options[key], config.settings
        if not option.derive:
            return False
        return bool(with_derived(settings | {key: None}, [option])[key] == settings[key])

    keys = [key for key in config.settings if key not in not_inherited and not is_derived(key)]
    return {key: config.settings[key] for key in keys} | {"seed": config.training.seed + 1}
