"""Quick checks for the bugs in a variant that would fake a gain or waste a long run."""

from gptlab.checks.automatic import (
    FAULTS,
    LEAKS,
    LeakReport,
    check_config,
    config_warnings,
    find_leaks,
    is_leak,
    training_leak_caveat,
)
from gptlab.checks.tiny_model import TINY_SHAPE, TINY_VOCAB_SIZE
