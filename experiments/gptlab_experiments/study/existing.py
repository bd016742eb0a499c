"""`compare`: arms and verdicts from runs that already exist."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gptlab import GptlabError, Run
from gptlab.checks import leaks_of
from gptlab.config import CORE_OPTIONS, Config, Registry, other_changes
from gptlab.plugins import PluginRecord, plugins_needed
from gptlab.storage import RunSource
from gptlab.support import note, read_as, reading, some, unknown
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.first_format import added_variants, package_fingerprint
from gptlab_experiments.study.plan import ANSWER, DEFAULT_MARGIN, PLAN, is_study
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import Answer, ArmSummary, StudyAnswer
from gptlab_experiments.study.verdict.compare import conclude


def compare_runs(
    paths: Sequence[Path],
    control: str | None,
    margin: float | None,
    picture: Path,
    registry: Registry,
) -> Answer:
    """Loose runs are judged together, and each study apart, so that its intervals stay its own."""
    from gptlab_experiments.study.report import plots  # matplotlib is slow to import

    folders = list({folder.resolve(): folder for folder in _folders(paths)}.values())
    loose = _tables_of_runs([folder for folder in folders if not is_study(folder)])
    studies = [*filter(None, map(_read_study, filter(is_study, folders)))]
    tables = [*loose, *(table for _, own in studies for table in own)]
    if not tables:
        raise GptlabError(f"There is no finished run in {some(map(str, paths)) or 'no folder'}.")
    for arm in itertools.chain(*tables):
        _screen_late(arm, registry)
    if control:
        _put_first(control, tables)
    plots.save(plots.loss_curves(tables), picture)
    stopped = any(_stopped_by_itself(folder.resolve().parent.parent) for folder in folders)
    answers = (
        [conclude(loose, DEFAULT_MARGIN if margin is None else margin, stopped)] if loose else []
    )
    whole, *others = answers + [_answer_again(*study, margin) for study in studies]
    for answer in others:
        shift = len(whole.tables)
        whole.comparisons.extend(
            dataclasses.replace(row, table=row.table + shift) for row in answer.comparisons
        )
        whole.tables.extend(answer.tables)
    return whole


def _stopped_by_itself(study: Path) -> bool:
    """Such a study's runs need its wider intervals, even when they are named one by one."""
    has_answer = is_study(study) and (study / ANSWER).is_file()
    return has_answer and read_as(StudyAnswer, study / ANSWER).sequential


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Runs and studies. `runs/*` also matches stray files, which are named and passed over."""
    for path in paths:
        with reading(path):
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


def _read_study(folder: Path) -> tuple[StudyAnswer, list[list[Arm]]] | None:
    """Its last answer, and those runs. The folder may also hold rate searches and outdated ones."""
    if not (folder / ANSWER).exists():
        note(f"Skipped {folder}: the study has not finished.")
        return None
    answer = read_as(StudyAnswer, folder / ANSWER)

    def arm(summary: ArmSummary, title: str) -> Arm:
        # By name alone, since the folder may have moved, even from Windows.
        names = (PureWindowsPath(run).name for run in [*summary.runs, *summary.runs_at_other_rates])
        found = Arm(summary.name, None, title)
        for run in _ended(folder / "runs" / name for name in names):
            found.add(run.settings["seed"], [run])
        return found

    tables = [
        [arm(each, f"{folder.name} {t.title}".strip()) for each in t.arms] for t in answer.tables
    ]
    with reading(folder / ANSWER):
        for row in answer.comparisons:
            control, own = tables[row.table][0], {a.name: a for a in tables[row.table]}[row.arm]
            control.vary = own.vary = row.vary
            if answer.tuning:
                search = {s.arm: s for s in answer.tuning}[control.label]
                control.untuned_rate = own.untuned_rate = search.shared_lr or search.lr
            # What only the study knew, such as a failed seed, goes with the arm to another control.
            own.caveats = [c for c in row.caveats if c not in fairness.caveats(control, own)]
            if answer.tuning and search.shared_lr is None:
                own.caveats.append("its interval leaves out the luck of tuning (run-exp resume)")
    return answer, tables


def _answer_again(
    stored: StudyAnswer, tables: Sequence[Sequence[Arm]], margin: float | None
) -> Answer:
    """The study's own rows, but for another margin or control, or runs that prove unsound."""
    answer = conclude(tables, stored.margin if margin is None else margin, stored.sequential)
    kept = {(row.table, row.control, row.arm): row for row in stored.comparisons}
    pairs = [(table[0], arm) for table in tables for arm in table[1:]]
    for index, (row, pair) in enumerate(zip(answer.comparisons, pairs, strict=True)):
        if own := kept.get((row.table, row.control, row.arm)):
            since = [caveat for side in pair for caveat in side.caveats]
            row.caveats = own.caveats = [*dict.fromkeys([*own.caveats, *since])]
            is_unsound = row.verdict == "diverged" or (row.seeds and fairness.why_unsound(*pair))
            if margin is None and not is_unsound:
                answer.comparisons[index] = own
    return answer


def _ended(folders: Iterable[Path]) -> Iterator[Run]:
    for run in map(Run, folders):
        if run.files.has_ended():
            yield run
        else:
            note(f"Skipped {run.folder}: it has not finished.")


def _screen_late(arm: Arm, registry: Registry) -> None:
    """Runs that do not say whether they leak are checked now, if their code is still at hand."""

    def is_as_trained(plugin: PluginRecord, config: Config) -> bool:
        if plugin.source and plugin in plugins_needed(config):
            return True
        added = (registry.get(*each) for each in added_variants(plugin))
        return plugin.name == "gptlab" and all(
            package_fingerprint(v, registry) == plugin.source for v in added
        )

    for run in (run for run in arm.runs.values() if run.record.leaks is None):
        with suppress(GptlabError):
            config = RunSource(str(run.folder), registry).config
            if all(is_as_trained(plugin, config) for plugin in run.record.plugins):
                run.record = dataclasses.replace(run.record, leaks=leaks_of(config))
        # A study screens its own, but the first release passed over those among gptlab's.
        was_screened = run.record.study and not any(map(added_variants, run.record.plugins))
        if run.record.leaks is None and not was_screened:
            arm.caveats.append(f"{arm.name} could not be checked for leaks (run-exp check)")


def _tables_of_runs(folders: Sequence[Path]) -> list[list[Arm]]:
    """One for each corpus, with the arm nearest to the baseline as its control."""
    tables: dict[str, list[Arm]] = {}
    for run in _ended(folders):
        _add(run, tables.setdefault(run.record.data.fingerprint, []))
    for text, table in tables.items():
        sources = some((Path(path).name for path in table[0].example.settings["data"]), 2)
        names: list[str] = []
        for arm in table:
            # Of runs with one name, the plainest keeps it, and the others say how they differ.
            namesakes = (other for other in table if other.example.record.name == arm.name)
            plainest = min(namesakes, key=_distance_from_baseline).example
            changes = other_changes(plainest.settings, arm.example.settings, CORE_OPTIONS)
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


def _put_first(name: str, tables: Sequence[list[Arm]]) -> None:
    def answers(arm: Arm) -> bool:
        return name == arm.name or any(
            name in (run.record.name, run.folder.name)
            or Path(name).resolve() == run.folder.resolve()
            for run in arm.runs.values()
        )

    if not any(map(answers, itertools.chain(*tables))):
        raise unknown("--control", name, dict.fromkeys(a.name for a in itertools.chain(*tables)))
    for table in tables:
        if asked := list(filter(answers, table)):
            control = min(asked, key=lambda arm: (arm.name != name, len(arm.name)))
            table.insert(0, table.pop(table.index(control)))
