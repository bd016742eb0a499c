"""`compare`: arms and verdicts from runs that already exist."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from gptlab import GptlabError, Run
from gptlab.config import Option, Registry, describe_changes
from gptlab.support import note, read_dataclass, read_errors, short_list
from gptlab_experiments.study.arms import Arm, ArmTables, paired
from gptlab_experiments.study.plan import ANSWER, DEFAULT_MARGIN, PLAN, is_study
from gptlab_experiments.study.stored import ended, put_first, read_study, screen_late
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import Answer, StudyAnswer
from gptlab_experiments.study.verdict.conclude import conclude, rules_for


def compare_runs(
    paths: Sequence[Path],
    control: str | None,
    margin: float | None,
    picture: Path,
    registry: Registry,
) -> Answer:
    """Loose runs are judged together, and each study apart, so that its intervals stay its own."""
    from gptlab_experiments.study.report import run_plots, style  # matplotlib is slow to import

    folders = list({folder.resolve(): folder for folder in _folders(paths)}.values())
    loose = _tables_of_runs(
        [folder for folder in folders if not is_study(folder)], registry.options
    )
    studies = [*_studies(filter(is_study, folders))]
    tables = [*loose, *(table for _, own in studies for table in own)]
    if not tables:
        raise GptlabError(
            f"There is no finished run in {short_list(map(str, paths)) or 'no folder'}."
        )
    for arm in itertools.chain(*tables):
        screen_late(arm, registry)
    if control:
        put_first(control, tables)
    style.save(run_plots.loss_curves(tables), picture)
    stopped = any(_stopped_by_itself(folder.resolve().parent.parent) for folder in folders)
    rules = rules_for(loose, DEFAULT_MARGIN if margin is None else margin, stopped)
    answers = [conclude(loose, rules)] if loose else []
    whole, *others = answers + [_answer_again(*study, margin) for study in studies]
    for answer in others:
        shift = len(whole.tables)
        for row in answer.comparisons:
            row.table += shift
        for pair in answer.interactions:
            pair.table += shift
        whole.comparisons.extend(answer.comparisons)
        whole.interactions.extend(answer.interactions)
        whole.trends.extend(answer.trends)
        whole.tables.extend(answer.tables)
    return whole


def _stopped_by_itself(study: Path) -> bool:
    """Such a study's runs need its wider intervals, even when they are named one by one."""
    has_answer = is_study(study) and (study / ANSWER).is_file()
    return has_answer and read_dataclass(StudyAnswer, study / ANSWER).sequential


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Runs and studies. `runs/*` also matches stray files, which are named and passed over."""
    for path in paths:
        with read_errors(path):
            if not path.exists():
                matches = [] if path.is_absolute() else sorted(Path().glob(str(path)))
                if not matches:  # Windows' shells leave a glob to the program
                    raise GptlabError(f"{path} does not exist.")
                yield from _folders(matches)
            elif (path / "config.json").exists() or is_study(path):
                yield path
            elif any(path.glob("*/config.json")) or any(path.glob(f"*/{PLAN}")):
                yield from _folders(sorted(path.iterdir()))
            else:
                note(f"Skipped {path}: it is not a run folder, having no config.json.")


def _studies(folders: Iterable[Path]) -> Iterator[tuple[StudyAnswer, list[list[Arm]]]]:
    for folder in folders:
        if not (folder / ANSWER).exists():
            note(f"Skipped {folder}: the study has not finished.")
            continue
        answer, tables = read_study(folder)
        for arm in itertools.chain(*tables):
            arm.title = f"{folder.name} {arm.title}".strip()
        yield answer, tables


def _answer_again(stored: StudyAnswer, tables: ArmTables, margin: float | None) -> Answer:
    """The study's own rows, but for another margin or control, or runs that prove unsound."""
    rules = rules_for(
        tables, stored.margin if margin is None else margin, stored.sequential, stored.folds
    )
    answer = conclude(tables, rules)
    kept = {(row.table, row.control, row.arm): row for row in stored.comparisons}
    for index, (row, pair) in enumerate(zip(answer.comparisons, paired(tables), strict=True)):
        if own := kept.get((row.table, row.control, row.arm)):
            since = [caveat for side in pair for caveat in side.caveats]
            row.caveats = own.caveats = [*dict.fromkeys([*own.caveats, *since])]
            is_unsound = row.verdict == "diverged" or (row.seeds and fairness.why_unsound(*pair))
            if margin is None and not is_unsound:
                answer.comparisons[index] = own
    return answer


def _tables_of_runs(folders: Sequence[Path], options: Mapping[str, Option]) -> list[list[Arm]]:
    """One for each corpus, with the arm nearest to the baseline as its control."""
    tables: dict[str, list[Arm]] = {}
    for run in ended(folders):
        _add(run, tables.setdefault(run.record.data.fingerprint, []))
    for text, table in tables.items():
        sources = short_list((Path(path).name for path in table[0].example.settings["data"]), 2)
        names: list[str] = []
        for arm in table:
            # Of runs with one name, the plainest keeps it, and the others say how they differ.
            namesakes = (other for other in table if other.example.record.name == arm.name)
            plainest = min(namesakes, key=_distance_from_baseline).example
            changes = describe_changes(plainest.settings, arm.example.settings, options)
            names.append(name := " ".join([arm.name, *changes]))
            arm.name = name if names.count(name) == 1 else f"{name} ({names.count(name)})"
            arm.title = f"{sources} ({text})"
        table.insert(0, table.pop(table.index(min(table, key=_distance_from_baseline))))
    return list(tables.values())


def _add(run: Run, table: list[Arm]) -> None:
    """To the arm whose runs differ from it only in their seed."""
    for arm in table:
        if all(fairness.same_but_for_seed(other, run) for other in arm.runs.values()):
            break
    else:
        table.append(arm := Arm(run.record.name))
    seed = run.settings["seed"]
    *older, arm.runs[seed] = sorted(
        filter(None, [arm.runs.get(seed), run]), key=lambda each: each.files.summary.stat().st_mtime
    )
    for repeat in older:
        note(f"Skipped {repeat.folder}: {arm.runs[seed].folder} repeats it, seed and all.")


def _distance_from_baseline(arm: Arm) -> tuple[int, ...]:
    record = arm.example.record
    return record.name != "baseline", len(record.variants), len(record.changes)
