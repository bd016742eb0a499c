"""`run-exp compare`: verdicts from runs and studies that already exist."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gptlab import GptlabError, Run
from gptlab.checks import LeakReport, find_leaks, training_leak_caveat
from gptlab.config import Option, Registry, describe_changes
from gptlab.plugins import changed_plugins
from gptlab.storage import RunSource
from gptlab.support import note, read_dataclass, read_errors, short_list, unknown_name_error
from gptlab_experiments.study.arms import Arm, ArmResults, Group, control_pairs, index_runs
from gptlab_experiments.study.forecast.calibration import load_calibration
from gptlab_experiments.study.forecast.calls import add_forecasts
from gptlab_experiments.study.metrics import metric_for
from gptlab_experiments.study.plan import PLAN, RESULTS, is_board, is_study
from gptlab_experiments.study.results import Results, StudyResults
from gptlab_experiments.study.store import ended_runs, read_study
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.analysis import analyse, make_verdict_config


def compare_runs(
    paths: Sequence[Path],
    control: str | None,
    margin: float | None,
    plot_path: Path,
    registry: Registry,
) -> Results:
    """Judge the runs and studies at `paths`, and plot their curves in `plot_path`.

    Single runs are judged together, and each study apart, so that its confidence intervals stay its
    own. `control` and `margin` replace the default ones, or each study's, unless they are None.
    """
    from gptlab_experiments.study.report import run_plots, style  # matplotlib is slow to import

    folders = list({folder.resolve(): folder for folder in _find_folders(paths)}.values())
    single_runs = ended_runs(folder for folder in folders if not is_study(folder))
    # Each is the stored results of a study, or None for the single runs, with their groups.
    sources: list[tuple[StudyResults | None, list[Group]]] = []
    groups = _group_runs(single_runs, registry.options)
    for metric in dict.fromkeys(group[0].metric for group in groups):  # each has its own margin
        sources.append((None, [group for group in groups if group[0].metric == metric]))
    sources += _read_studies(folder for folder in folders if is_study(folder))
    if not sources:
        raise GptlabError(
            f"There is no finished run in {short_list(map(str, paths)) or 'no folder'}."
        )
    if control:
        check_control_exists(control, [group for _, groups in sources for group in groups])
    sources = [(stored, prepare_groups(groups, control, registry)) for stored, groups in sources]
    all_groups = [group for _, groups in sources for group in groups]
    style.save(run_plots.plot_curves(all_groups), plot_path)
    return _concatenate(
        [
            _rejudge_study(stored, groups, margin, registry)
            if stored
            else _judge_runs(groups, margin, folders)
            for stored, groups in sources
        ]
    )


def open_study(folder: Path, registry: Registry) -> tuple[StudyResults, list[Group]]:
    """Return a stored study's results and groups, with the verdicts and caveats of `compare`.

    Whatever shows a stored study reads it here, since study.json may lack what was learnt later.
    """
    stored, groups = read_study(folder)
    groups = prepare_groups(groups, None, registry)
    return dataclasses.replace(
        stored, **vars(_rejudge_study(stored, groups, None, registry))
    ), groups


def check_control_exists(name: str, groups: Sequence[Group]) -> None:
    """Raise if --control's value, `name`, matches no arm or run in `groups`."""
    arms = list(itertools.chain(*groups))
    if not any(_is_named(arm, name) for arm in arms):
        raise unknown_name_error("--control", name, dict.fromkeys(arm.name for arm in arms))


def prepare_groups(groups: Sequence[Group], control: str | None, registry: Registry) -> list[Group]:
    """Return stored groups ready to judge: checked for leaks, and with the arm `control` first."""
    prepared: list[Group] = []
    for group in groups:
        arms = [_check_for_leaks(arm, registry) for arm in group]
        if matches := [arm for arm in arms if control and _is_named(arm, control)]:
            chosen = min(matches, key=lambda arm: (arm.name != control, len(arm.name)))
            arms = [chosen, *(arm for arm in arms if arm is not chosen)]
        prepared.append(arms)
    return prepared


def _is_named(arm: ArmResults, name: str) -> bool:
    """Return whether `name` is the arm's name, or the name or folder of one of its runs."""
    return name == arm.name or any(
        name in (run.record.name, run.folder.name) or Path(name).resolve() == run.folder.resolve()
        for run in arm.runs.values()
    )


def _check_for_leaks(arm: ArmResults, registry: Registry) -> ArmResults:
    """Check the runs that did not record whether they leak, and return the arm with the outcome.

    If a run's code is no longer available, the arm gets a caveat instead.
    """
    leaks: list[str] = []
    is_unchecked = False
    for run in arm.runs.values():
        if run.record.leaks is None:
            if report := _find_leaks(run, registry):
                leaks += report.variants
                arm = arm.with_caveats(map(training_leak_caveat, report.in_training))
            is_unchecked |= not (report or run.record.was_checked)
        is_unchecked |= run.record.may_leak and not run.record.was_checked
    if is_unchecked:
        arm = arm.with_caveats([f"{arm.name} could not be checked for leaks (run-exp check)"])
    return dataclasses.replace(arm, unrecorded_leaks=tuple(leaks))


def _find_leaks(run: Run, registry: Registry) -> LeakReport | None:
    """Check the run's variants for leaks. Return None if their code is missing or has changed."""
    if all(plugin.source for plugin in run.record.plugins):
        with suppress(GptlabError):
            config = RunSource(str(run.folder), registry).config
            if not changed_plugins(run.record.plugins, config.registry):
                report = find_leaks(config)
                if report and (report.variants or report.is_certain):
                    return report
    return None


def _find_folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the run and study folders at or inside `paths`, and report anything else as skipped."""
    for path in paths:
        with read_errors(path):
            if not path.exists():
                # Windows' shells leave a glob for the program to expand.
                matches = [] if path.is_absolute() else sorted(Path().glob(str(path)))
                if not matches:
                    raise GptlabError(f"{path} does not exist.")
                yield from _find_folders(matches)
            elif is_board(path):
                note(f"Skipped {path}: `run-exp board` shows the ideas that were tried there.")
            elif (path / "config.json").exists() or is_study(path):
                yield path
            elif any(path.glob("*/config.json")) or any(path.glob(f"*/{PLAN}")):
                yield from _find_folders(sorted(path.iterdir()))
            else:
                note(f"Skipped {path}: it is not a run folder, since it has no config.json.")


def _read_studies(folders: Iterable[Path]) -> Iterator[tuple[StudyResults, list[Group]]]:
    """Yield each finished study's results and groups. A group's title gains the folder's name."""
    for folder in folders:
        if not (folder / RESULTS).exists():
            note(f"Skipped {folder}: the study has not finished.")
            continue
        results, groups = read_study(folder)
        yield results, [[_prefix_title(arm, folder.name) for arm in group] for group in groups]


def _prefix_title(arm: ArmResults, prefix: str) -> ArmResults:
    """Return a copy of `arm` whose group's title starts with `prefix`."""
    design = dataclasses.replace(arm.design, title=f"{prefix} {arm.design.title}".strip())
    return dataclasses.replace(arm, design=design)


def _judge_runs(groups: Sequence[Group], margin: float | None, folders: Sequence[Path]) -> Results:
    """Judge groups that were made from single runs. `folders` are all that were named."""
    # The runs of a sequential study need its wider confidence intervals, even if named one by one.
    sequential = any(_is_sequential_study(folder.resolve().parent.parent) for folder in folders)
    margin = groups[0][0].metric.margin if margin is None else margin
    return analyse(groups, make_verdict_config(groups, margin, sequential))


def _is_sequential_study(folder: Path) -> bool:
    """Return whether `folder` holds a finished study that ran with --seeds auto."""
    has_results = is_study(folder) and (folder / RESULTS).is_file()
    return has_results and read_dataclass(StudyResults, folder / RESULTS).sequential


def _rejudge_study(
    stored: StudyResults, groups: Sequence[Group], margin: float | None, registry: Registry
) -> Results:
    """Analyse a stored study again, keeping each of its stored comparisons that still holds.

    A comparison is replaced if the margin or the control is another, or if its runs turn out to
    have leaked or diverged.
    """
    config = make_verdict_config(
        groups, stored.margin if margin is None else margin, stored.sequential, stored.folds
    )
    results = analyse(groups, config)
    stored_comparisons = {(each.table, each.control, each.arm): each for each in stored.comparisons}
    comparisons = []
    for new, (control, arm) in zip(results.comparisons, control_pairs(groups), strict=True):
        old = stored_comparisons.get((new.table, new.control, new.arm))
        if old is None:
            comparisons.append(new)
            continue
        is_invalid = new.verdict == "diverged" or (
            new.seeds and fairness.why_incomparable(control, arm)
        )
        caveats = list(dict.fromkeys([*old.caveats, *control.all_caveats, *arm.all_caveats]))
        if old.ci and new.ci and all(map(math.isclose, old.ci, new.ci)):
            old.interval = new.interval  # which earlier releases did not store
        old.lr, old.control_lr = new.lr, new.control_lr
        kept = old if margin is None and not is_invalid else new
        forecast = None if is_invalid else old.forecast
        comparisons.append(dataclasses.replace(kept, caveats=caveats, forecast=forecast))
    results = dataclasses.replace(results, comparisons=comparisons)
    if any(each.forecast for each in stored.comparisons) and not all(
        c.forecast for c in comparisons
    ):
        add_forecasts(results, groups, load_calibration(stored.protocol, registry))
    return results


def _concatenate(parts: Sequence[Results]) -> Results:
    """Join several results into one, renumbering their groups. The margin is the first one's."""
    joined = Results([], [], parts[0].margin)
    for part in parts:
        offset = len(joined.tables)
        for comparison in part.comparisons:
            joined.comparisons.append(
                dataclasses.replace(comparison, table=comparison.table + offset)
            )
        for interaction in part.interactions:
            joined.interactions.append(
                dataclasses.replace(interaction, table=interaction.table + offset)
            )
        joined.trends.extend(part.trends)
        joined.tables.extend(part.tables)
    return joined


def _group_runs(runs: Iterable[Run], options: Mapping[str, Option]) -> list[Group]:
    """Sort single runs into one group for each corpus, and within it into arms."""
    by_corpus: dict[str, list[dict[int, Run]]] = {}
    for run in runs:
        _add_to_arm(run, by_corpus.setdefault(run.record.data.fingerprint, []))
    return [_make_group(arms, options) for arms in by_corpus.values()]


def _add_to_arm(run: Run, arms: list[dict[int, Run]]) -> None:
    """Add `run` to the arm whose runs differ from it only in their seed, or else to a new arm.

    Each of `arms` holds its runs by seed. Of two runs with one seed, the newer is kept.
    """
    for runs in arms:
        if all(fairness.same_but_for_seed(other, run) for other in runs.values()):
            break
    else:
        runs = {}
        arms.append(runs)
    seed = run.settings["seed"]
    if seed in runs:
        older, run = sorted([runs[seed], run], key=lambda each: each.files.summary.stat().st_mtime)
        note(
            f"Skipped {older.folder}: {run.folder} is a newer run with the same settings and seed."
        )
    runs[seed] = run


def _make_group(arms: Sequence[Mapping[int, Run]], options: Mapping[str, Option]) -> Group:
    """Name arms, given as their runs by seed, and put the one nearest to the baseline first."""
    first_runs = [next(iter(runs.values())) for runs in arms]
    record = first_runs[0].record
    sources = short_list((Path(path).name for path in record.options["data"] or ()), 2)
    title = record.options["task"] or f"{sources} ({record.data.fingerprint})"
    names: list[str] = []
    group = []
    for runs, run in zip(arms, first_runs, strict=True):
        # Of runs with one name, the plainest keeps it, and the others add how they differ.
        namesakes = [other for other in first_runs if other.record.name == run.record.name]
        plainest = min(namesakes, key=_distance_from_baseline)
        changes = describe_changes(plainest.settings, run.settings, options)
        name = " ".join([run.record.name, *changes])
        names.append(name)
        unique_name = name if names.count(name) == 1 else f"{name} ({names.count(name)})"
        arm = Arm(unique_name, title=title)
        group.append(
            ArmResults(arm, index_runs(runs.values(), arm), metric=metric_for(record.task_metric))
        )
    control = min(group, key=lambda arm: _distance_from_baseline(arm.first_run))
    return [control, *(arm for arm in group if arm is not control)]


def _distance_from_baseline(run: Run) -> tuple[int, ...]:
    """Return a sort key that puts the run with the fewest changes from the baseline first."""
    return (
        run.record.name not in ("baseline", run.settings["task"]),
        len(run.record.variants),
        len(run.record.changes),
    )
