"""Checks that find, in seconds, the bugs that fake a gain or waste a night."""

from gptlab.checks.screening import FAULTS, LEAKS, doubts, leaks_of, screen
from gptlab.checks.subject import TINY_SHAPE
