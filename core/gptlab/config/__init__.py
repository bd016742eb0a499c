"""Settings: what each one is, the variants that they name, and how their layers become a Config."""

from gptlab.config.changes import diff, labels_for, other_changes
from gptlab.config.layers import Config, Labels, Layer, merge, parse_layer, read_toml, resolve
from gptlab.config.options import (
    Option,
    flag,
    key_of,
    keys_of,
    option,
    options_of,
    parse_into,
    show,
)
from gptlab.config.schema import (
    BUDGETS,
    CORE_OPTIONS,
    GROUPS,
    HUB,
    MODEL_SLOTS,
    SHAPE,
    STDLIB,
    TINY_SHAKESPEARE,
    DataConfig,
    DeviceConfig,
    MachineConfig,
    ModelConfig,
    OutputConfig,
    ReadingConfig,
    TrainConfig,
)
from gptlab.config.variants import Origin, Registry, Variant, options_for
