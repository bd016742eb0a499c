"""Comparing one arm with its control, seed by seed, and stating the verdict in a sentence."""

from statistics import fmean

from gptlab_experiments.study.arms import ArmResults, format_values
from gptlab_experiments.study.metrics import Metric, convert_margin
from gptlab_experiments.study.plan import MAX_SEEDS
from gptlab_experiments.study.regimes import Regime
from gptlab_experiments.study.results import Comparison, Estimate
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.contrast import VerdictConfig, common_seeds, contrast
from gptlab_experiments.study.verdict.statistics import Judgement


def compare(
    control: ArmResults, arm: ArmResults, config: VerdictConfig, group_index: int = 0
) -> Comparison:
    """Compare `arm` with `control` at their common seeds, and give it a verdict and caveats."""
    caveats = [*fairness.find_caveats(control, arm), *control.all_caveats, *arm.all_caveats]
    seeds_differ_in_kind = config.folds or arm.design.regimes  # each has its own text, or recipe
    if (config.sequential or seeds_differ_in_kind) and common_seeds([control, arm]):
        # Otherwise this comparison would depend on how many seeds the others took.
        control = control.at_seeds(arm.runs)
        if seeds_differ_in_kind:
            arm = arm.at_seeds(control.runs)
    comparison = Comparison(
        arm=arm.name,
        control=control.name,
        lr=arm.lr,
        control_lr=control.lr,
        tuned_values=arm.tuned_values,
        control_tuned_values=control.tuned_values,
        metric=arm.metric.name,
        seeds=len(common_seeds([control, arm])),
        margin=config.margin,
        table=group_index,
        vary=arm.design.vary,
        caveats=list(dict.fromkeys(caveats)),
        folds=config.folds,
    )
    comparison.sentence = _fill_in(comparison, control, arm, config)
    return comparison


def metric_used(estimate: Estimate, arm: ArmResults) -> Metric:
    """Return the metric that `estimate` is in: the arm's, or its replacement across tokenizers."""
    return arm.metric if estimate.metric == arm.metric.name else arm.metric.across_tokenizers


def judge_untuned(
    comparison: Comparison, control: ArmResults, arm: ArmResults, config: VerdictConfig
) -> Judgement | None:
    """Judge a tuned arm against its control with both at the untuned learning rate.

    Returns None if `comparison` has no Δ, or if the runs at that learning rate diverged.
    """
    if arm.untuned_lr is None or not comparison.deltas:
        return None
    untuned_control, untuned_arm = control.at_lr(arm.untuned_lr), arm.at_lr(arm.untuned_lr)
    if not (untuned_control.runs and untuned_arm.runs):
        return None
    if untuned_control.at_seeds(arm.runs).diverged_seeds or untuned_arm.diverged_seeds:
        return None
    metric = metric_used(comparison, arm)
    deltas = _deltas_by_candidate(untuned_control, untuned_arm, metric, config.folds)
    config = config.allowing_for_items(
        {untuned_arm: 1, untuned_control: -1}, config.num_comparisons
    )
    return config.judge(deltas, metric, comparison.margin, config.num_comparisons)


def deltas_by_regime(
    control: ArmResults, arm: ArmResults, metric: Metric
) -> dict[str, list[float]]:
    """Return the Δ at each seed, by its regime's name. Without regimes, the one name is ""."""
    regimes = dict.fromkeys(arm.design.regimes or [Regime()])
    return {
        regime.name: _paired_deltas(control.in_regime(regime), arm.in_regime(regime), metric, None)
        for regime in regimes
    }


def _paired_deltas(
    control: ArmResults, arm: ArmResults, metric: Metric, folds: int | None
) -> list[float]:
    """Return the arm's score minus the control's, for each common seed or each fold."""
    deltas = contrast({arm: 1, control: -1}, arm.score_function(metric), folds)
    return [float(delta) for delta in deltas]


def _fill_in(
    comparison: Comparison, control: ArmResults, arm: ArmResults, config: VerdictConfig
) -> str:
    """Set the comparison's Δ, confidence interval and verdict, and return its sentence.

    Whatever the runs cannot support stays None, and the sentence says why.
    """
    no_verdict = f"{arm.name} gets no verdict"
    if not (control.runs and arm.runs):
        return f"{no_verdict}: no run of {control.name if arm.runs else 'it'} finished."
    comparison.differences = fairness.differences(control.first_run, arm.first_run)
    if reason := fairness.why_incomparable(control, arm):
        return f"{no_verdict}: {reason}."
    metric = arm.metric
    if not fairness.same_tokenizer(control.first_run, arm.first_run):
        metric = metric.across_tokenizers
    comparison.metric = metric.name
    for side in (arm, control):
        if side.diverged_seeds:
            comparison.verdict = "diverged"
            count = f"{len(side.diverged_seeds)} of {len(side.runs)}"
            return f"{side.name} diverged in {count} runs; try a lower --lr."
    control_mean, arm_mean = control.mean_score(metric), arm.mean_score(metric)
    for side in (arm, control):
        if side.scorer.task_scores(side.first_run).get(metric.name) == "cannot":
            comparison.verdict = "cannot"
            remedy = " Choose another control." if side is control else ""
            return (
                f"{side.name} cannot be scored on {metric.name}, since it has weights for only "
                f"{side.first_run.settings['context']} positions.{remedy}"
            )
    if control_mean is None or arm_mean is None:
        return f"{no_verdict}: there is no validation score that both arms have."
    if not comparison.seeds:
        comparison.delta = arm_mean - control_mean
        return f"{no_verdict}: it shares no seed with {control.name}, so its Δ is not paired."

    text = control.scorer.text(control.first_run)
    comparison.margin = convert_margin(config.margin, arm.metric, metric, text)
    comparison.deltas = _paired_deltas(control, arm, metric, config.folds)
    deltas = _deltas_by_candidate(control, arm, metric, config.folds)
    paired = config.allowing_for_items({arm: 1, control: -1}, config.num_comparisons)
    judged = paired.judge(deltas, metric, comparison.margin, config.num_comparisons)
    comparison.delta, comparison.ci, comparison.verdict, comparison.seeds_needed = judged
    if items := arm.scorer.by_item(arm.first_run):
        comparison.items, comparison.seeds_needed = len(items), None
    tried = ([each.best for each in _usable_candidates(side)] for side in (arm, control))
    comparison.interval = paired.explain(deltas, metric, config.num_comparisons, *tried)
    if arm.design.regimes:
        by_regime = deltas_by_regime(control, arm, metric)
        comparison.regimes = {name: fmean(deltas) for name, deltas in by_regime.items() if deltas}
    sentence = _verdict_sentence(comparison, metric.in_unit)
    for side in (each for each in (arm, control) if each.tuned_values):
        values = len({candidate.tuned for candidate in side.runs_by_candidate})
        sentence += f" {side.name} is at {format_values(side.tuned_values)}, the best of {values}."
    if arm.untuned_lr is None:
        return sentence
    lrs = f"{arm.lr:g} against {control.lr:g}"
    sentence += f" At the tuned learning rates, {lrs}, Δ is {format_delta(judged.delta, judged.ci)}"
    if untuned := judge_untuned(comparison, control, arm, config):
        delta = format_delta(untuned.delta, untuned.ci)
        sentence += f"; at the untuned learning rate {arm.untuned_lr:g}, {delta}"
    return f"{sentence}."


def _usable_candidates(arm: ArmResults) -> list[ArmResults]:
    """Return the arm's results for each candidate of which no run diverged."""
    return [each for each in arm.split_by_candidate() if not each.diverged_seeds]


def _deltas_by_candidate(
    control: ArmResults, arm: ArmResults, metric: Metric, folds: int | None
) -> list[list[list[float]]]:
    """Return the paired differences as (arm's candidate, control's candidate, seed)."""
    controls, arms = _usable_candidates(control), _usable_candidates(arm)
    return [[_paired_deltas(other, each, metric, folds) for other in controls] for each in arms]


def _verdict_sentence(comparison: Comparison, unit: str) -> str:
    """Return the sentence that states the verdict of a comparison with a paired Δ."""
    arm, control = comparison.arm, comparison.control
    if comparison.regimes:  # the forecast printed beside this may say otherwise
        control += " in these runs"
    match comparison:
        case Comparison(verdict="better" | "worse" as verdict, ci=(low, high)):
            near, far = sorted([abs(low), abs(high)])
            least = f"{near:.3f}" if near >= 0.001 else f"{near:.1g}"
            return f"{arm} is {verdict} than {control}, by {least} to {far:.3f} {unit}."
        case Comparison(verdict="equivalent"):
            return f"{arm} is equivalent to {control}, to within {comparison.margin:.3g} {unit}."
        case Comparison(verdict="inconclusive", items=int(items), seeds=seeds):
            return (
                f"{arm} cannot be distinguished from {control} on {items} items at {seeds} seeds."
            )
        case Comparison(verdict="inconclusive", folds=int(folds)):
            return f"{arm} cannot be distinguished from {control} over {folds} folds of this text."
        case Comparison(verdict="inconclusive", regimes=dict(), delta=float(delta)):
            return f"{arm} cannot be distinguished from {control}, where Δ is {delta:+.3f} {unit}."
        case Comparison(verdict="inconclusive", seeds_needed=needed):
            count = f"about {needed}" if needed else f"more than {MAX_SEEDS}"
            return (
                f"{arm} cannot be distinguished from {control} yet; {count} seeds might decide it, "
                f"a rough guess from the {comparison.seeds} so far."
            )
    counted = "one seed" if comparison.seeds == 1 else f"{comparison.seeds} seeds"
    return (
        f"{arm} differs from {control} by {comparison.delta:+.3f} {unit} at {counted}, "
        "too few for a verdict."
    )


def format_delta(delta: float, ci: tuple[float, float] | None) -> str:
    """Return a difference and its confidence interval as text: "+0.012 [-0.003, +0.027]"."""
    return f"{delta:+.3f} {format_interval(ci)}".rstrip()


def format_interval(ci: tuple[float, float] | None) -> str:
    """Return an interval as text, "[-0.003, +0.027]", or "" if there is none."""
    return "[{:+.3f}, {:+.3f}]".format(*ci) if ci else ""
