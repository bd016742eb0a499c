"""Settings: their definitions, the variants that they name, and how they resolve to a Config."""

from gptlab.config.architecture import Architecture
from gptlab.config.changes import describe_changes, diff, protocol_diff, protocol_settings
from gptlab.config.choices import Choice, join_choices, parse_choices
from gptlab.config.options import (
    Option,
    flag,
    format_value,
    hyphenated,
    key_of,
    keys_of,
    options_of,
    parse_into,
    with_derived,
)
from gptlab.config.registry import (
    Origin,
    Protocol,
    Registry,
    is_modifier,
    options_for,
    overrides_of,
)
from gptlab.config.resolve import Config, Labels, Overrides, merge, parse_overrides, read_toml
from gptlab.config.schema import (
    BUDGETS,
    CORE_OPTIONS,
    GROUPS,
    HUB,
    LR_KEYS,
    MODEL_SLOTS,
    SHAPE,
    SLOTS,
    DataConfig,
    DeviceConfig,
    OutputConfig,
    ReadingConfig,
)
