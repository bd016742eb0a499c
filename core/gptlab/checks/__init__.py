"""Quick checks for the bugs in a variant that would fake a gain or waste a long run."""

from gptlab.checks.screening import FAULTS, LEAKS, config_warnings, find_leaks, is_leak, screen
from gptlab.checks.tiny_model import TINY_SHAPE, TINY_VOCAB_SIZE
