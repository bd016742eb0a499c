"""gptlab's experiments, studies and command line. Only the names in `__all__` are public."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

# The command comes through here, and must be able to handle Ctrl-C before torch is imported.
if TYPE_CHECKING:
    from gptlab import Experiment
    from gptlab.plugins import Plugin

__all__ = ["experiment", "load_study", "run_study"]


def experiment(name: str) -> Experiment:
    """Return the built-in experiment called `name`, or the one that a .py file defines."""
    from gptlab_experiments.catalog import find_experiment

    return find_experiment(name)


def run_study(
    *arms: str | Experiment | dict[str, Any], plugins: Iterable[Plugin] = (), **settings: Any
) -> dict[str, Any]:
    """Run a study as `run-exp study` does, with `settings` as flags, and return its JSON."""
    from gptlab.plugins import as_plugins, load_registry
    from gptlab.support import as_dicts
    from gptlab_experiments.study.api import start_study
    from gptlab_experiments.study.commands import format_python_call
    from gptlab_experiments.study.parse_arms import plugins_of_arms

    registry = load_registry([*as_plugins(plugins), *plugins_of_arms(arms)])
    results = start_study(arms, [settings], registry, format_python_call(arms, settings, plugins))
    return cast(dict[str, Any], as_dicts(results))


def load_study(folder: str | os.PathLike[str]) -> dict[str, list[dict[str, Any]]]:
    """Load a finished study as lists of rows, each of which `pandas.DataFrame` accepts.

    The keys are `comparisons`, `curves`, `delta_curves`, `trends` and `interactions`.
    """
    from gptlab.plugins import load_registry
    from gptlab_experiments.study.compare_runs import open_study
    from gptlab_experiments.study.report.rows import study_records

    return study_records(*open_study(Path(folder).expanduser(), load_registry()))
