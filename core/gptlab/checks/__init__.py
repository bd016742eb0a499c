"""Checks that find, in seconds, the bugs that fake a gain or waste a night."""

from gptlab.checks.screening import FAULTS, LEAKS, config_warnings, find_leaks, screen
from gptlab.checks.tiny_model import TINY_SHAPE
