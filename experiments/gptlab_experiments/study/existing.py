"""`compare`: arms and verdicts from runs that already exist."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from gptlab.console import note
from gptlab.errors import GptlabError, some, unknown
from gptlab.files import fingerprint, read_record, reading
from gptlab.tracking.naming import other_changes
from gptlab_experiments.study import fairness
from gptlab_experiments.study.results import Arm, Group, Result
from gptlab_experiments.study.verdicts import conclude


def compare_runs(
    paths: Sequence[Path], control: str | None, margin: float, picture: Path
) -> dict[str, Any]:
    from gptlab_experiments.study import plots

    by_corpus: dict[str, list[Result]] = {}
    for result in _read(paths):
        by_corpus.setdefault(result.record["data"]["fingerprint"], []).append(result)
    if not by_corpus:
        raise GptlabError(f"There is no finished run in {some(map(str, paths)) or 'no folder'}.")
    groups = [Group(_arms(results), _title(results[0])) for results in by_corpus.values()]
    arms = [arm for group in groups for arm in group.arms]
    if control and not any(_answers_to(arm, control) for arm in arms):
        raise unknown("--control", control, dict.fromkeys(arm.name for arm in arms))
    for group in groups:
        first = min(group.arms, key=lambda arm: _rank_as_control(arm, control))
        group.arms.sort(key=lambda arm: arm is not first)
    plots.save(plots.loss_curves(groups), picture)
    return conclude(groups, margin) | {"plot": str(picture)}


def _read(paths: Sequence[Path]) -> Iterator[Result]:
    """`runs/*` also matches stray files and runs under way, which are named and passed over."""
    for path in {path.resolve(): path for path in map(Path, paths)}.values():
        if not path.exists():
            matches = [] if path.is_absolute() else sorted(Path().glob(str(path)))
            if not matches:  # Windows' shells leave a glob to the program
                raise GptlabError(f"{path} does not exist.")
            yield from _read(matches)
        elif (path / "plan.json").exists():
            yield from _read(_runs_of_study(path))
        elif not (path / "config.json").exists():
            if any(path.glob("*/config.json")):
                yield from _read(sorted(path.glob("*/")))
            else:
                note(f"Skipped {path}: it is not a run folder, having no config.json.")
        elif result := Result.read(path):
            yield result
        else:
            note(f"Skipped {path}: it has not finished.")


def _runs_of_study(folder: Path) -> list[Path]:
    """Those behind its last answer. The folder may also hold rate searches and outdated runs."""
    path = folder / "study.json"
    if not path.exists():
        note(f"Skipped {folder}: the study has not finished.")
        return []
    with reading(path):
        arms = [arm for table in read_record(path)["tables"] for arm in table["arms"]]
        return [folder / "runs" / PureWindowsPath(run).name for arm in arms for run in arm["runs"]]


def _title(result: Result) -> str:
    names = some((Path(source).name for source in result.settings["data"]), 2)
    return f"{names} ({result.record['data']['fingerprint']})"


def _arms(results: Sequence[Result]) -> list[Arm]:
    by_config: dict[str, Arm] = {}
    for result in results:
        arm = by_config.setdefault(fingerprint(fairness.facts(result)), Arm(result.record["name"]))
        seed = result.settings["seed"]
        *older, arm.results[seed] = sorted(
            filter(None, [arm.results.get(seed), result]), key=_ended
        )
        for repeat in older:
            note(f"Skipped {repeat.folder}: {arm.results[seed].folder} repeats it, seed and all.")
    arms = list(by_config.values())
    names: list[str] = []
    for arm in arms:
        # Of runs with one name, the plainest keeps it, and the others say how they differ.
        namesakes = (other for other in arms if other.example.record["name"] == arm.name)
        plainest = min(namesakes, key=lambda other: _distance_from_baseline(other.example))
        changes = other_changes(arm.example.settings, plainest.example.settings)
        names.append(" ".join([arm.name, *changes]))
        repeats = names.count(names[-1])
        arm.name = names[-1] if repeats == 1 else f"{names[-1]} ({repeats})"
    return arms


def _ended(result: Result) -> float:
    return (result.folder / "summary.json").stat().st_mtime


def _answers_to(arm: Arm, name: str) -> bool:
    folders = [result.folder for result in arm.results.values()]
    return (
        name in (arm.name, arm.example.record["arm"], *(folder.name for folder in folders))
        or Path(name).resolve() in [folder.resolve() for folder in folders]
        or name == arm.example.record["name"]
    )


def _rank_as_control(arm: Arm, wanted: str | None) -> tuple[int, ...]:
    asked = wanted is not None and _answers_to(arm, wanted)
    return arm.name != wanted, not asked, *_distance_from_baseline(arm.example)


def _distance_from_baseline(result: Result) -> tuple[int, ...]:
    record = result.record
    return record["name"] != "baseline", len(record["variants"]), len(record["changes"])
