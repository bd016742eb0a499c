"""Checks that find, in seconds, the bugs that fake a gain or waste a night."""

from gptlab.checks.runner import LEAKS, Finding, check, foreign, run_checks
from gptlab.checks.subject import TINY_SHAPE, Subject
