"""Arms from what lies on disk: a study's last answer, and runs that have ended."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gptlab import GptlabError, Run
from gptlab.checks import find_leaks
from gptlab.config import Registry
from gptlab.plugins import changed_plugins
from gptlab.storage import RunSource
from gptlab.support import note, read_dataclass, read_errors, shell_quote, unknown_name_error
from gptlab_experiments.study.arms import Arm, paired
from gptlab_experiments.study.plan import ANSWER, PLAN, is_study
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import ArmSummary, StudyAnswer, Table


def read_study(folder: Path) -> tuple[StudyAnswer, list[list[Arm]]]:
    """Its last answer, and those runs. The folder may also hold rate searches and outdated ones."""
    if not is_study(folder):
        raise GptlabError(f"{folder} is not a study's folder: there is no {folder / PLAN}.")
    if not (folder / ANSWER).exists():
        raise GptlabError(
            f"The study has not finished. Go on with `run-exp resume {shell_quote(folder)}`."
        )
    answer = read_dataclass(StudyAnswer, folder / ANSWER)

    def arm(summary: ArmSummary, table: Table) -> Arm:
        # By name alone, since the folder may have moved, even from Windows.
        names = (PureWindowsPath(run).name for run in [*summary.runs, *summary.runs_at_other_rates])
        found = Arm(summary.name, None, table.title, parts=summary.parts, rung=table.rung)
        found.is_matched = table.matched
        for run in ended(folder / "runs" / name for name in names):
            found.add(run.settings["seed"], [run])
        return found

    tables = [[arm(each, table) for each in table.arms] for table in answer.tables]
    with read_errors(folder / ANSWER):
        for arms, table in zip(tables, answer.tables, strict=True):
            arms[0].budgets = [arm(each, table) for each in table.budgets]
        for row, _ in zip(answer.comparisons, paired(tables), strict=True):
            if any(len(pair) != 2 for pair in row.differences.values()):
                raise ValueError("a difference is not a pair")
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


def ended(folders: Iterable[Path]) -> Iterator[Run]:
    for run in map(Run, folders):
        if run.files.has_ended():
            yield run
        else:
            note(f"Skipped {run.folder}: it has not finished.")


def screen_late(arm: Arm, registry: Registry) -> None:
    """Runs that do not say whether they leak are checked now, if their code is still at hand."""
    for run in arm.runs.values():
        if run.record.leaks is None and all(plugin.source for plugin in run.record.plugins):
            with suppress(GptlabError):
                config = RunSource(str(run.folder), registry).config
                if not changed_plugins(run.record.plugins, config.registry):
                    run.record = dataclasses.replace(run.record, leaks=find_leaks(config))
        if run.record.leaks is None and not run.record.was_screened:
            arm.caveats.append(f"{arm.name} could not be checked for leaks (run-exp check)")


def put_first(name: str, tables: Sequence[list[Arm]]) -> None:
    def answers(arm: Arm) -> bool:
        return name == arm.name or any(
            name in (run.record.name, run.folder.name)
            or Path(name).resolve() == run.folder.resolve()
            for run in arm.runs.values()
        )

    if not any(map(answers, itertools.chain(*tables))):
        raise unknown_name_error(
            "--control", name, dict.fromkeys(a.name for a in itertools.chain(*tables))
        )
    for table in tables:
        if asked := list(filter(answers, table)):
            control = min(asked, key=lambda arm: (arm.name != name, len(arm.name)))
            table.insert(0, table.pop(table.index(control)))
