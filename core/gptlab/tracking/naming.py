"""Saying how one run differs from another, in a few words."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gptlab.config import BUDGETS, MachineConfig, OutputConfig, default_rate
from gptlab.options import options_of, show
from gptlab.registry import SLOTS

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
    """As key=value, without private ones and those that only follow from another."""
    return [
        f"{key.replace('_', '-')}={show(value)}"
        for key, value in differences(settings, reference).items()
        if key not in (*SLOTS, "qk_norm", *PRIVATE) and not _follows(key, settings)
    ]


def _follows(key: str, settings: Settings) -> bool:
    value = settings[key]
    if key == "min_lr":
        return math.isclose(value, settings["lr"] / 10)
    implied = {"qkv_bias": settings["bias"], "stride": settings["context"]}
    implied["lr"] = default_rate(settings["width"])
    return value == implied[key] if key in implied else key in BUDGETS and value is None


def run_name(experiment: str, settings: Settings, experiments_own: Settings) -> str:
    """`rmsnorm+swiglu` for the baseline with two variants; `diary+rope` for another experiment."""
    variants = variant_changes(settings, experiments_own)
    return "+".join(variants if experiment == "baseline" and variants else [experiment, *variants])


def file_name(name: str) -> str:
    return re.sub(r"[^\w+=,-]+", "_", name)[:60].strip("-_") or "run"
