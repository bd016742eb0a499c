"""Turning the value of --slurm into submitit's parameters. A bad setting raises ValueError."""

import math
import re
import shlex
from typing import Any

from gptlab.support import note
from gptlab_experiments.study.parse_arms import parse_key_values

_COMMON_KEYS = ("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "name")
"""submitit's names for every kind of cluster. Any other setting is Slurm's own."""
_DEFAULTS: dict[str, Any] = {"timeout_min": 60, "name": "gptlab"}
_SYNONYMS = {"time": "timeout_min", "job_name": "name", "tasks_per_node": "ntasks_per_node"}
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WARNING_SECONDS = 90
LOCAL_WARNING_SECONDS = 30
_EARLY_SECONDS = 60
"""Slurm may send its warning signal this much sooner than it is asked to."""


def parse_settings(settings: str) -> dict[str, Any]:
    """Parse --slurm's KEY=VALUE pairs into one spelling of each key, and submitit's types."""
    given: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, text in parse_key_values(settings).items():
        key = spelling.removeprefix("slurm_")
        key = _SYNONYMS.get(key, key)
        other = spellings.setdefault(key.removesuffix("_gb"), spelling)
        if other != spelling:
            raise ValueError(f"{other} and {spelling} set the same thing. Keep one.")
        given[key] = _parse_value(key, text)
        if (gpus := _count_gpus(key, text)) > 1:
            note(
                f"warning: A run uses one GPU, so {spelling}={text} leaves {gpus - 1} idle in each "
                "job. Ask for one: the study's runs are separate jobs, which use the others."
            )
    return _DEFAULTS | given


def _count_gpus(key: str, text: str) -> int:
    """Return how many GPUs a setting asks for, as in gpus_per_node=a100:8 or gres=gpu:8."""
    if key in ("gpus_per_node", "gpus_per_task", "num_gpus"):
        counts = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text)
    else:
        counts = re.findall(r"\bgpu:(?:[^:,]+:)?(\d+)(?=,|$)", text) if key == "gres" else []
    return sum(map(int, counts))


def _parse_value(key: str, text: str) -> Any:
    """Convert one setting's text to the type that submitit expects, and warn if it is doubtful."""
    match key:
        case "timeout_min":
            return _parse_minutes(text)
        case "cpus_per_task" | "cpus_per_gpu" | "signal_delay_s":
            if not (text.isdecimal() and int(text)):
                raise ValueError(f"{key} must be a whole number above 0.")
            return int(text)
        case "gpus_per_node" | "gpus_per_task" | "num_gpus" if text.isdecimal():
            return int(text)
        case "nodes" | "ntasks_per_node":
            if text != "1":
                raise ValueError(f"a run is one process on one node. Leave out {key}.")
            return 1
        case "mem_gb":
            if not re.fullmatch(r"\d*\.?\d+", text):
                raise ValueError("mem_gb must be a number, as in mem_gb=16. mem=16G takes a unit.")
            return float(text)
        case "mem" | "mem_per_cpu" | "mem_per_gpu" if text.isdecimal():
            if 0 < int(text) <= (32 if key == "mem_per_cpu" else 256):  # too little for torch
                note(f"warning: Slurm reads {key}={text} as megabytes. Is it {key}={text}G?")
        case "exclusive":  # which may also be user or mcs
            return _SWITCHES.get(text.lower(), text) or None
        case "use_srun" | "stderr_to_stdout":
            if text.lower() not in _SWITCHES:
                raise ValueError(f"{key} must be true or false.")
            return _SWITCHES[text.lower()]
        case "setup" | "teardown":
            return [text]
        case "srun_args":
            return shlex.split(text)
        case "array_parallelism":
            note(f"warning: {key} does nothing here. --jobs limits how many runs are queued.")
        case "additional_parameters":
            raise ValueError(f"{key} cannot be given here. Use sbatch's SBATCH_* variables.")
    return text


def _parse_minutes(text: str) -> int:
    """Convert a time limit in any of Slurm's forms to whole minutes, rounded up, or 0 for none."""
    # submitit can requeue a job only if its limit is in minutes.
    if text.lower() in ("unlimited", "infinite"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError(
            f"{text!r} is not a time limit. Write minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or "
            "D-HH:MM:SS."
        )
    if "-" in text:
        units = [86400, 3600, 60, 1]
    elif text.count(":") == 2:
        units = [3600, 60, 1]
    else:
        units = [60, 1]
    counts = map(int, re.split("[-:]", text))
    return math.ceil(sum(count * unit for count, unit in zip(counts, units, strict=False)) / 60)


def warning_seconds(given: dict[str, Any]) -> int:
    """Return how long before a job's time limit Slurm should signal its run to save."""
    usable = (60 * given["timeout_min"] or math.inf) - _EARLY_SECONDS
    warning = int(given.get("signal_delay_s", min(_WARNING_SECONDS, max(1, usable / 2))))
    if warning > usable:
        least = math.ceil((warning + _EARLY_SECONDS) / 60)
        other = ", or lower signal_delay_s" if "signal_delay_s" in given else ""
        note(
            f"warning: Slurm could signal a run to save as soon as it starts. Allow {least} "
            f"minutes or more{other}."
        )
    return warning


def to_submitit_parameters(given: dict[str, Any], warning: int) -> dict[str, Any]:
    """Return the settings under submitit's names, with the signal `warning` seconds ahead."""
    given = given | {"signal_delay_s": warning}
    if cpus := given.get("cpus_per_task"):  # Slurm 22.05's srun does not inherit it from sbatch
        given["srun_args"] = [f"--cpus-per-task={cpus}", *given.get("srun_args", ())]
    parameters = {key if key in _COMMON_KEYS else f"slurm_{key}": given[key] for key in given}
    if isinstance(given.get("gpus_per_node"), str):  # a100:1, where the common name wants a count
        parameters["slurm_gpus_per_node"] = parameters.pop("gpus_per_node")
    return parameters
