"""Saying how one run differs from another, in a few words."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gptlab.config.options import options_of, show
from gptlab.config.schema import BUDGETS, MachineConfig, OutputConfig, default_rate
from gptlab.config.variants import SLOTS

Settings = Mapping[str, Any]

PRIVATE = ("data", "field", "init_from", "out")
"""Paths and names from the user's own files."""
INCIDENTAL = {option.key for group in (MachineConfig, OutputConfig) for option in options_of(group)}
INCIDENTAL = INCIDENTAL - {"precision"} | {"seed", "eval_every", "log_every", "checkpoint_every"}
"""These do not make a run another experiment."""


def differences(settings: Settings, reference: Settings) -> dict[str, Any]:
    """Every setting that matters and is not the reference's."""
    return {
        key: value
        for key, value in settings.items()
        if key not in INCIDENTAL and show(value) != show(reference.get(key))
    }


def variant_changes(settings: Settings, reference: Settings) -> list[str]:
    changed = differences(settings, reference)
    slots = [slot for slot in SLOTS if slot in changed]
    names = [f"no-{slot}" if changed[slot] == "none" else changed[slot] for slot in slots]
    return names + ([f"qk-{changed['qk_norm']}"] if changed.get("qk_norm") else [])


def other_changes(settings: Settings, reference: Settings) -> list[str]:
    """As key=value, without private ones and those that follow from another in both."""
    named = (*SLOTS, *PRIVATE, *(["qk_norm"] if settings["qk_norm"] else []))
    return [
        f"{key.replace('_', '-')}={show(value)}"
        for key, value in differences(settings, reference).items()
        if key not in named
        and not (key in BUDGETS and value is None)
        and not (_follows(key, settings) and _follows(key, reference))
    ]


def _follows(key: str, settings: Settings) -> bool:
    """Whether the setting is left open, or is what the others would make it."""
    implied = {
        "min_lr": (settings["lr"] or 0) / 10,
        "lr": default_rate(settings["width"]),
        "qkv_bias": settings["bias"],
        "stride": settings["context"],
    }
    return key in implied and (settings[key] is None or math.isclose(settings[key], implied[key]))


def run_name(experiment: str, settings: Settings, experiments_own: Settings) -> str:
    """`rmsnorm+swiglu` for the baseline with two variants; `diary+rope` for another experiment."""
    variants = variant_changes(settings, experiments_own)
    return "+".join(variants if experiment == "baseline" and variants else [experiment, *variants])


def file_name(name: str) -> str:
    return re.sub(r"[^\w+=,-]+", "_", name)[:60].strip("-_") or "run"
