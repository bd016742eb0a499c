"""Settings: what each one is, the variants that they name, and how their layers become a Config."""

from gptlab.config.changes import all_changes, departures, diff, laid_down
from gptlab.config.layers import Config, Labels, Layer, merge, parse_layer, read_toml
from gptlab.config.options import Option, flag, key_of, keys_of, options_of, parse_into, show
from gptlab.config.schema import (
    BUDGETS,
    CORE_OPTIONS,
    GROUPS,
    MODEL_SLOTS,
    DataConfig,
    DeviceConfig,
    OutputConfig,
    ReadingConfig,
)
from gptlab.config.variants import Registry, layers_of, options_for
