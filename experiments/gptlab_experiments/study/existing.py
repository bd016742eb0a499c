"""`compare`: arms and verdicts from runs that already exist."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from gptlab import GptlabError
from gptlab.config.diff import other_changes
from gptlab.support.console import note
from gptlab.support.errors import some, unknown
from gptlab.support.files import fingerprint, read_record, reading
from gptlab_experiments.study import fairness
from gptlab_experiments.study.results import Arm, Group, Result
from gptlab_experiments.study.verdicts import conclude


def compare_runs(
    paths: Sequence[Path], control: str | None, margin: float, picture: Path
) -> dict[str, Any]:
    from gptlab_experiments.study import plots

    folders = list({folder.resolve(): folder for folder in _folders(paths)}.values())
    studies = [folder for folder in folders if (folder / "plan.json").exists()]
    by_corpus: dict[str, list[Result]] = {}
    for folder in (folder for folder in folders if folder not in studies):
        if result := Result.read(folder):
            by_corpus.setdefault(result.record["data"]["fingerprint"], []).append(result)
        else:
            note(f"Skipped {folder}: it has not finished.")
    groups = [Group(_arms(results), _title(results[0])) for results in by_corpus.values()]
    for group in groups:
        _put_first(group, min(group.arms, key=lambda arm: _distance_from_baseline(arm.example)))
    groups += [group for folder in studies for group in _groups_of_study(folder)]
    if not groups:
        raise GptlabError(f"There is no finished run in {some(map(str, paths)) or 'no folder'}.")
    arms = [arm for group in groups for arm in group.arms]
    if control and not any(_answers_to(arm, control) for arm in arms):
        raise unknown("--control", control, dict.fromkeys(arm.name for arm in arms))
    for group in groups:
        if asked := [arm for arm in group.arms if control and _answers_to(arm, control)]:
            _put_first(group, min(asked, key=lambda arm: (arm.name != control, len(arm.name))))
    plots.save(plots.loss_curves(groups), picture)
    return conclude(groups, margin) | {"plot": str(picture)}


def _put_first(group: Group, control: Arm) -> None:
    group.arms.sort(key=lambda arm: arm is not control)


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Runs and studies. `runs/*` also matches stray files, which are named and passed over."""
    for path in paths:
        with reading(path):
            if not path.exists():
                matches = [] if path.is_absolute() else sorted(Path().glob(str(path)))
                if not matches:  # Windows' shells leave a glob to the program
                    raise GptlabError(f"{path} does not exist.")
                yield from _folders(matches)
            elif (path / "config.json").exists() or (path / "plan.json").exists():
                yield path
            elif any(path.glob("*/config.json")) or any(path.glob("*/plan.json")):
                yield from _folders(sorted(path.iterdir()))
            else:
                note(f"Skipped {path}: it is not a run folder, having no config.json.")


def _groups_of_study(folder: Path) -> list[Group]:
    """As in its last answer. The folder may also hold rate searches and outdated runs."""
    path = folder / "study.json"
    if not path.exists():
        note(f"Skipped {folder}: the study has not finished.")
        return []

    def arm(described: dict[str, Any]) -> Arm:
        # By name alone, since the folder may have moved, even from Windows.
        runs = (
            Result.read(folder / "runs" / PureWindowsPath(run).name) for run in described["runs"]
        )
        return Arm(
            described["name"], {result.settings["seed"]: result for result in runs if result}
        )

    answer = read_record(path)
    with reading(path):
        vary = {row["table"]: row["vary"] for row in answer["comparisons"]}
        return [
            Group(
                [arm(described) for described in table["arms"]],
                f"{folder.name} {table['title']}".strip(),
                vary[index],
                tuned=bool(answer["tuning"]),
            )
            for index, table in enumerate(answer["tables"])
        ]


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
    return name == arm.name or any(
        name in (result.record["name"], result.folder.name)
        or Path(name).resolve() == result.folder.resolve()
        for result in arm.results.values()
    )


def _distance_from_baseline(result: Result) -> tuple[int, ...]:
    record = result.record
    return record["name"] != "baseline", len(record["variants"]), len(record["changes"])
