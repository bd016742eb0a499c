"""A study's earlier results, which are kept when it reaches a verdict about other runs.

Each is a folder under `earlier/` with its own plan, results, report and plots. Its runs stay among
the study's.
"""

import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from gptlab import GptlabError
from gptlab.support import fingerprint, note, read_dataclass, shell_quote, write_errors
from gptlab_experiments.study.plan import PLAN, REPORT, RESULTS
from gptlab_experiments.study.results import GroupSummary

EARLIER = "earlier"


@dataclass(frozen=True)
class _Tables:
    """The one key of study.json that matters here."""

    tables: list[GroupSummary]


def set_aside(study: Path) -> None:
    """Copy the study's results into `earlier/`, before a command that may replace them."""
    runs = _runs_judged(study)
    if not runs or any(_runs_judged(folder) == runs for folder in _earlier(study)):
        return
    written = time.localtime((study / RESULTS).stat().st_mtime)
    name = f"{time.strftime('%Y%m%d-%H%M%S', written)}-{fingerprint(sorted(runs))[:6]}"
    files = [study / PLAN, study / RESULTS, study / REPORT, *study.glob("*.png")]
    with write_errors(study / EARLIER), tempfile.TemporaryDirectory(".partial", ".", study) as tmp:
        copy = Path(tmp, name)
        copy.mkdir()
        for file in (each for each in files if each.is_file() and not each.is_symlink()):
            shutil.copy2(file, copy)
        (study / EARLIER).mkdir(exist_ok=True)
        copy.rename(study / EARLIER / name)


def prune(study: Path) -> None:
    """Delete the earlier results whose runs the latest include, and point to the others."""
    latest = _runs_judged(study)
    for folder in _earlier(study):
        runs = _runs_judged(folder)
        if runs and runs <= latest:
            shutil.rmtree(folder, ignore_errors=True)
    if kept := _earlier(study):
        note(
            f"Earlier results about other runs are kept in {study / EARLIER}. For the latest:\n"
            f"  run-exp compare {shell_quote(kept[-1])}"
        )
    else:
        with suppress(OSError):
            (study / EARLIER).rmdir()


def runs_folder(study: Path) -> Path:
    """Return the folder that holds the runs of a study, or of one of its earlier results."""
    own, place = study / "runs", study.resolve().parent
    return place.parent / "runs" if place.name == EARLIER and not own.exists() else own


def _earlier(study: Path) -> list[Path]:
    """Return the folders of a study's earlier results, oldest first."""
    return sorted(file.parent for file in study.glob(f"{EARLIER}/*/{RESULTS}"))


def _runs_judged(folder: Path) -> set[str]:
    """Return the names of the runs that the results in `folder` rest on, if it has results."""
    try:
        tables = read_dataclass(_Tables, folder / RESULTS).tables
    except GptlabError:
        return set()
    arms = [arm for table in tables for arm in (*table.arms, *table.budgets)]
    return {PureWindowsPath(run).name for arm in arms for run in arm.runs + arm.runs_at_other_rates}
