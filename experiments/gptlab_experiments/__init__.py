"""gptlab's experiments, studies and command line. Only the names in `__all__` are public."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

# The command comes through here, and must be able to answer a Ctrl-C before torch is imported.
if TYPE_CHECKING:
    from gptlab import Experiment
    from gptlab.plugins import Plugin

__all__ = ["experiment", "load_study", "run_study"]


def experiment(name: str) -> Experiment:
    """One of `run-exp list`'s experiments, or the one in a .py file."""
    from gptlab_experiments.catalog import find_experiment

    return find_experiment(name)


def run_study(
    *arms: str | Experiment | dict[str, Any], plugins: Iterable[Plugin] = (), **settings: Any
) -> dict[str, Any]:
    """`run-exp study`, with `settings` in the place of flags. Returns what --json prints."""
    from gptlab.plugins import as_plugins, load_registry
    from gptlab.support import as_dicts
    from gptlab_experiments.study.api import ask
    from gptlab_experiments.study.recipes import plugins_among
    from gptlab_experiments.study.resume import in_python

    registry = load_registry([*as_plugins(plugins), *plugins_among(arms)])
    answer = ask(arms, [settings], registry, in_python(arms, settings, plugins))
    return cast(dict[str, Any], as_dicts(answer))


def load_study(folder: str | os.PathLike[str]) -> dict[str, list[dict[str, Any]]]:
    """A finished study as lists of rows, each of which `pandas.DataFrame` takes as it is.

    The keys are `comparisons`, `curves`, `delta_curves`, `trends` and `interactions`.
    """
    from gptlab_experiments.study.report.rows import study_rows
    from gptlab_experiments.study.stored import read_study

    return study_rows(*read_study(Path(folder).expanduser()))
