"""`run-exp eval STUDY`: judging a study again, with its stored weights scored on other text."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError, Run
from gptlab.config import Registry
from gptlab.plugins import changed_plugins, side_effects
from gptlab.storage import RunSource
from gptlab.support import note, short_list
from gptlab_experiments.study.arms import ArmResults, Group, split_by_regime
from gptlab_experiments.study.compare_runs import check_control_exists, prepare_groups
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Metric, ScoredText, Scorer
from gptlab_experiments.study.report.page import write_position_plot
from gptlab_experiments.study.results import EvalResults, PositionLosses, Results, StudyResults
from gptlab_experiments.study.store import read_study
from gptlab_experiments.study.verdict.analysis import analyse, make_verdict_config
from gptlab_experiments.study.verdict.contrast import common_seeds, confidence_band, contrast

Scores = dict[str, Any]
"""What `TrainedModel.evaluate` returns, or each downstream task's result by its name."""
_ROUNDING_NATS = 0.005
"""How far a loss may be from the one that another device or precision computed."""


class EvalScorer(Scorer):
    """Scores runs by evaluating their weights, instead of reading what they stored.

    `split` names the split of each run's own corpus that `evaluate` scores, or is None if it scores
    all the runs on one other text.
    """

    def __init__(self, evaluate: Callable[[Run], Scores], split: str | None) -> None:
        self._evaluate, self._split = evaluate, split
        self.scores: dict[Path, Scores] = {}
        """By run folder, the scores of the runs that have been evaluated."""

    def evaluate(self, run: Run) -> None:
        """Evaluate the run's weights and keep the scores, unless that is done or it diverged."""
        if not run.has_diverged and run.folder not in self.scores:
            self.scores[run.folder] = self._evaluate(run)

    def score(self, run: Run, metric: Metric) -> float | None:
        """Return the metric's value from evaluating the run, or None if it was not evaluated."""
        scores = self.other_scores(run) or self.scores.get(run.folder, {})
        return scores.get(metric.val_key.removeprefix("val/"))

    def task_scores(self, run: Run) -> Mapping[str, float | str]:
        return dict(self.scores.get(run.folder, {}).get("task_scores", {}))

    def text(self, run: Run) -> ScoredText:
        """Describe the text on which the run was evaluated."""
        if self._split == "val":
            return super().text(run)
        if self._split == "test":
            test = run.record.data.test
            return ScoredText((test.fingerprint,), test.tokens, test.bytes)
        scores = self.scores.get(run.folder, {})
        return ScoredText(("other text",), scores.get("tokens", 0), scores.get("bytes"))


def rescore(
    folder: Path,
    evaluate: Callable[[Run], Scores],
    split: str | None,
    control: str | None,
    plot_path: Path,
    registry: Registry,
) -> EvalResults:
    """Score every run of the study in `folder` with `evaluate`, and judge the arms by that.

    `split` is the split of the runs' own corpus that `evaluate` scores, or None for other text.
    `control` names another control. The loss at each position is plotted in `plot_path`.
    """
    scorer = EvalScorer(evaluate, split)
    stored, groups = score_runs(folder, scorer, control, registry)
    config = make_verdict_config(groups, stored.margin, stored.sequential, stored.folds)
    results = analyse(groups, config)
    positions = list(_position_losses(results, groups, scorer, stored.folds))
    plot = str(plot_path) if positions else None
    rescored = EvalResults(**vars(results), folder=str(folder), positions=positions, plot=plot)
    if plot:
        names = [arm.name for group in stored.tables for arm in group.arms]
        write_position_plot(plot_path, rescored, names)
    return rescored


def score_runs(
    folder: Path, scorer: EvalScorer, control: str | None, registry: Registry
) -> tuple[StudyResults, list[Group]]:
    """Evaluate each run of a study, and return its stored results and its groups with `scorer`."""
    stored, stored_groups = read_study(folder)
    if control:
        check_control_exists(control, stored_groups)
    groups = [
        _rescore_group(group, scorer, registry)
        for group in prepare_groups(stored_groups, control, registry)
    ]
    if not scorer.scores:
        errors = [arm.scoring_error for group in groups for arm in group if arm.scoring_error]
        raise GptlabError(f"{errors[0]}." if errors else f"No run of {folder} has finished.")
    return stored, groups


def _rescore_group(group: Group, scorer: EvalScorer, registry: Registry) -> Group:
    """Evaluate every arm of a group, and the control's runs for --multiplier. Return a copy."""
    control, *others = (_rescore_arm(arm, scorer, registry) for arm in group)
    budgets = tuple(_rescore_arm(arm, scorer, registry) for arm in control.budgets)
    control = dataclasses.replace(control, budgets=budgets)
    scored = [arm for arm in others if not arm.scoring_error]
    if control.scoring_error and len(scored) > 1:
        error = f"{control.scoring_error}. To compare the others, pass --control {scored[0].name}"
        control = dataclasses.replace(control, scoring_error=error)
    return [control, *others]


def _rescore_arm(arm: ArmResults, scorer: EvalScorer, registry: Registry) -> ArmResults:
    """Evaluate the arm's runs, and return its results with the new scores, or with the error.

    Every candidate is evaluated, so that a tuned arm's confidence interval still allows for the
    choice among them.
    """
    note(f"Scoring {arm.design.label}.")
    error = None
    try:
        for run in arm.all_runs:
            source = RunSource(str(run.folder), registry)
            if changes := source.code_changes(only_variants=True):
                raise GptlabError(changes[0])
            if run is arm.first_run and not run.has_diverged:
                _require_unaffected(run, source)
            scorer.evaluate(run)
    except GptlabError as failure:
        error = f"{arm.name} cannot be scored that way. {str(failure).rstrip('.')}"
    return dataclasses.replace(
        arm, metric=arm.metric.of_weights, scorer=scorer, scoring_error=error
    )


def _require_unaffected(run: Run, source: RunSource) -> None:
    """Raise if the run's loss changes because other files' side effects apply here than in it."""
    registry, own = source.config.registry, {plugin.source for plugin in run.record.plugins}
    loaded = [each.name for each in side_effects(source.config, registry) if each.source not in own]
    missing = [plugin.name for plugin in changed_plugins(run.record.plugins, registry)]
    others = [*(f"with {name} imported" for name in loaded), *(f"without {n}" for n in missing)]
    if not others or run.outcome.val_loss is None:
        return
    precision = run.settings["precision"] if run.record.device_type == "cpu" else "fp32"
    try:
        model = Run(run.folder, _registry=registry).load(device="cpu", precision=precision)
        loss = model.evaluate()["loss"]
    except GptlabError as error:
        note(f"warning: {run.folder} may score differently {others[0]}. {error}")
        return
    if abs(loss - run.outcome.val_loss) > _ROUNDING_NATS:
        raise GptlabError(
            f"Its validation loss is {loss:.3f} {short_list(others)}, and was "
            f"{run.outcome.val_loss:.3f}. Score its runs one by one, each with its own plugins."
        )


def _position_losses(
    results: Results, groups: Sequence[Group], scorer: EvalScorer, folds: int | None
) -> Iterator[PositionLosses]:
    """Yield each scored arm's mean loss at each position, with its paired Δ where it has one."""

    def by_position(run: Run) -> Any:
        """Return the run's loss at each position of the sequence."""
        return scorer.scores[run.folder]["by_position"]

    # Under two tokenizers, the same position is not the same place in the text.
    pairable = {
        (comparison.table, comparison.arm)
        for comparison in results.comparisons
        if comparison.deltas and comparison.metric == DEFAULT_METRIC.name
    }
    for index, whole_group in enumerate(groups):
        group = split_by_regime([whole_group])[0]  # the others may have another context
        control = group[0]
        for arm in group:
            if not arm.runs or arm.scoring_error or arm.diverged_seeds:
                continue
            if "by_position" not in scorer.scores[arm.first_run.folder]:
                continue
            losses = contrast({arm: 1}, by_position).mean(0).tolist()
            is_paired = (index, arm.name) in pairable and common_seeds([control, arm])
            if is_paired and len(by_position(control.first_run)) == len(losses):
                deltas = contrast({arm: 1, control: -1}, by_position, folds)
                band = confidence_band((), deltas, folds)
                delta, low, high = band.mean.tolist(), band.low.tolist(), band.high.tolist()
                yield PositionLosses(arm.name, index, losses, delta, low, high)
            else:
                yield PositionLosses(arm.name, index, losses)
