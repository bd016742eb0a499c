"""The command that tests and calibrates a protocol: scorecard."""

from collections.abc import Iterator

from gptlab.config import (
    DeviceConfig,
    Option,
    OutputConfig,
    ReadingConfig,
    Registry,
    keys_of,
    options_of,
)
from gptlab.support import note
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.cli.printing import print_table
from gptlab_experiments.scorecard.run import run_scorecard
from gptlab_experiments.scorecard.scoring import LARGE_EFFECT, Record, Scorecard, ScoredRow
from gptlab_experiments.study.commands import format_shell_command
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.verdict.compare import format_interval


def _options(registry: Registry) -> Iterator[Option]:
    """Yield those of a study's flags that leave its protocol as it is."""
    keys = [key for group in (ReadingConfig, DeviceConfig, OutputConfig) for key in keys_of(group)]
    keys.remove("tidy_sample")
    yield from (registry.options[key] for key in ("protocol", "seed", "split", "compile", *keys))
    yield from (each for each in options_of(StudyOptions) if each.key in ("seeds", "jobs", "slurm"))


@command(
    Argument("ROW", "The rows to run. By default all, which also calibrates the protocol.", "*"),
    options=_options,
    examples=("scorecard --protocol lab.py --device cuda",),
)
def scorecard(call: Call) -> None:
    """Test a protocol on changes with published effects, and calibrate its forecasts."""
    settings, typed = call.settings(only_typed=["out"]), format_shell_command(call.words)
    result = run_scorecard(call.arguments, settings, call.registry, typed)
    call.show(result, _print_scorecard)
    note(f"Plot: {result.plot}")
    note(
        f"Calibration: {result.calibration}"
        if result.calibration
        else "No calibration was written. That takes every row, and forecasts for most of them."
    )


def _print_scorecard(result: Scorecard) -> None:
    """Print each row, and then how the held-out rows and the others fared."""
    header = "change", "grade", "held out", "published", "Δ", "forecast", "80% interval", "call", ""
    print_table(f"Scorecard of {result.protocol}", header, map(_cells, result.rows), range(3, 7))
    records = {"held out": result.held_out, "searched": result.searched}
    columns = {name: _summary(record) for name, record in records.items() if record}
    if columns:
        first = next(iter(columns.values()))
        rows = [[measure, *(each[measure] for each in columns.values())] for measure in first]
        print_table("", ["", *columns], rows, right=(1, 2))


def _cells(row: ScoredRow) -> list[str]:
    """Return a row of the scorecard as text."""
    forecast = row.forecast
    numbers = ["" if x is None else f"{x:+.3f}" for x in (row.published, row.delta, forecast.delta)]
    interval = format_interval(forecast.ci)
    is_missed = forecast.ci and not row.is_inside
    outcome = "wrong sign" if row.agreement < 0 else "missed" if is_missed else ""
    return [row.name, row.grade, "yes" * row.held_out, *numbers, interval, forecast.call, outcome]


def _summary(record: Record) -> dict[str, str]:
    """Return each measure of a record as text, by its description."""
    half_width = record.small_half_width
    return {
        "calls with the wrong sign": str(record.wrong_sign),
        "published Δ inside the interval": f"{record.inside} of {record.rows - record.not_covered}",
        "median half-width for a small change": "" if half_width is None else f"{half_width:.3f}",
        f"effects of {LARGE_EFFECT} or more called": f"{record.large_called} of {record.large}",
        "not covered": f"{record.not_covered} of {record.rows}",
        "median absolute error": f"{record.median_error:.3f}",
        "the same of always answering zero": f"{record.median_error_of_zero:.3f}",
    }
