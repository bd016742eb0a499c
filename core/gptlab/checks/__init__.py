"""Checks that find, in seconds, the bugs that fake a gain or waste a night."""

from gptlab.checks.screening import FAULTS, LEAKS, leaks_of, screen, untied_part
from gptlab.checks.subject import TINY_SHAPE
