"""Each comparison's forecast: whether the calibration covers it, its call, and its sentence."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from gptlab.config import flag
from gptlab.plugins import KEPT_WEIGHTS_INPUT
from gptlab_experiments.study.arms import Arm, ArmResults, Group, at_common_seeds, control_pairs
from gptlab_experiments.study.forecast.calibration import Calibration
from gptlab_experiments.study.forecast.errors import LEVEL, Deltas, ErrorModel
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.results import Comparison, Forecast, Results
from gptlab_experiments.study.trials import SIZE_KEYS
from gptlab_experiments.study.verdict.compare import deltas_by_regime
from gptlab_experiments.study.verdict.fairness import FLOPS_TOLERANCE, MANY_EPOCHS

_CONFLICT = 0.05
"""Regimes conflict if one has a gain and another a loss, each of more than this."""
_TEXT_KEYS = {"data", "mix", "sampler"}
_LOADED_WEIGHTS_KEYS = {"init_from", KEPT_WEIGHTS_INPUT}
_AT_SCALE = "100M parameters and more"
_TASKS = "For what needs a long context, run the study with --task mqar or --task copy."
_ENDINGS = {"helps": "it helps", "hurts": "it hurts", "too-small": "too small to call"}


def add_forecasts(
    results: Results, groups: Sequence[Group], calibration: Calibration | None
) -> None:
    """Give each comparison that has no forecast one, if there is a calibration."""
    for comparison, (control, arm) in zip(results.comparisons, control_pairs(groups), strict=True):
        if not calibration or comparison.forecast:
            continue
        reason = why_not_covered(comparison, control, arm, calibration.seeds)
        if reason := reason or _known_to_mislead(comparison, calibration):
            comparison.forecast = not_covered(reason)
            continue
        record = (
            f"Intervals like this one held for {calibration.held} of {calibration.tested} "
            "published changes that were held out."
        )
        deltas = deltas_by_regime(*at_common_seeds(control, arm), DEFAULT_METRIC)
        comparison.forecast = forecast(deltas, calibration.error_model, record)


def forecast(deltas: Deltas, error_model: ErrorModel, record: str = "") -> Forecast:
    """Return the forecast for a change that is covered, from its Δ at each seed of each regime."""
    delta, (low, high) = error_model.predict(deltas)
    call: Literal["helps", "hurts", "too-small"]
    call = "helps" if high < 0 else "hurts" if low > 0 else "too-small"
    sentence = f"At {_AT_SCALE}, expect {low:+.3f} to {high:+.3f} ({LEVEL:.0%}): {_ENDINGS[call]}."
    return Forecast(delta, (low, high), call, sentence, record)


def not_covered(reason: str) -> Forecast:
    """Return the forecast for a change that the calibration says nothing of."""
    return Forecast(None, None, "not-covered", f"There is no forecast for {_AT_SCALE}: {reason}")


def why_not_covered(
    comparison: Comparison, control: ArmResults, arm: ArmResults, seeds: int
) -> str | None:
    """Return why a comparison gets no forecast, and what to run instead, or None if it gets one.

    The protocol was calibrated at this many `seeds` in each regime.
    """
    if arm.metric != DEFAULT_METRIC:
        return "the calibration is for text, and not for a task. Use --ladder to see the trend."
    if comparison.verdict == "diverged":
        return "a run diverged. Pass --tune-lr."
    if not comparison.deltas:
        return "the runs give no Δ. Mend what withholds the verdict, and run the study again."
    control, arm = at_common_seeds(control, arm)
    deltas = deltas_by_regime(control, arm, DEFAULT_METRIC)
    reasons = (
        *_other_settings(control.design, arm.design),
        *_other_kind_of_change(comparison, control, arm),
        *_other_measure(comparison, control, arm),
        *_uninformative_runs(comparison, control, arm, deltas, seeds),
    )
    return next(iter(reasons), None)


def _known_to_mislead(comparison: Comparison, calibration: Calibration) -> str | None:
    """Return a reason if the arm changes a setting that the protocol is known to get backwards."""
    # An option that only one arm has came with its variant, and was not itself changed.
    changed = [key for key, values in comparison.differences.items() if None not in values]
    keys = [key for key in calibration.reversed_settings if key in changed]
    if not keys:
        return None
    return (
        f"on the scorecard, {calibration.protocol}'s runs reverse the published effect of "
        f"{', '.join(map(flag, keys))}. Run it for longer, with --protocol standard or a --ladder."
    )


def _other_settings(control: Arm, arm: Arm) -> Iterator[str]:
    """Yield a reason if the control overrides the protocol, or if the arm is of another size."""
    if control.overridden:
        yield (
            f"the control overrides the protocol's {', '.join(map(flag, control.overridden))}. "
            "Keep its settings, or calibrate a protocol of your own with `run-exp scorecard`."
            + f" {_TASKS}"
            * ("context" in control.overridden)
        )
    if resized := [key for key in arm.overridden if key in SIZE_KEYS]:
        yield (
            f"the arm changes {', '.join(map(flag, resized))}, and the calibration is for changes "
            "at one size. Run a --ladder, or see what the gain is worth with --multiplier."
            + f" {_TASKS}"
            * ("context" in resized)
        )


def _other_kind_of_change(
    comparison: Comparison, control: ArmResults, arm: ArmResults
) -> Iterator[str]:
    """Yield a reason if the change is of a kind that the scorecard has no row of."""
    advice = "unlike any in the calibration. Run a --ladder to see the trend."
    if comparison.differences.keys() & _TEXT_KEYS:
        yield f"the change chooses what text is trained on, {advice}"
    costs = [side.first_run.record.cost for side in (control, arm)]
    is_frozen = any(cost.trainable_params < cost.params for cost in costs)
    if is_frozen or comparison.differences.keys() & _LOADED_WEIGHTS_KEYS:
        yield f"the comparison has frozen or loaded weights, {advice}"


def _other_measure(comparison: Comparison, control: ArmResults, arm: ArmResults) -> Iterator[str]:
    """Yield a reason if Δ is not what the scorecard measures: the loss at equal, fresh tokens."""
    if comparison.metric != DEFAULT_METRIC.name:
        yield f"the calibration is of {DEFAULT_METRIC.label}. Use --ladder to see the trend."
    if abs((arm.mean("tokens") or 0) / (control.mean("tokens") or 1) - 1) > FLOPS_TOLERANCE:
        yield "the calibration is for arms with equal tokens. Run them with --match tokens."
    epochs = max(run.outcome.epochs for side in (control, arm) for run in side.runs.values())
    if epochs > MANY_EPOCHS:
        yield (
            f"the runs read their text up to {epochs:.0f} times, and the calibration is for text "
            "that is read once. Give more --data, or none."
        )


def _uninformative_runs(
    comparison: Comparison, control: ArmResults, arm: ArmResults, deltas: Deltas, seeds: int
) -> Iterator[str]:
    """Yield a reason if the runs are too few, the change cannot act, or the regimes conflict."""
    if min(map(len, deltas.values())) < seeds:
        each = " in each regime" if arm.design.regimes else ""
        yield (
            f"the calibration is for --seeds {seeds} or more{each}. Raise --seeds, or if the study "
            "lost runs or was cut short, continue it with `run-exp resume`."
        )
        return
    is_inert = set(control.design.inert_variants) != set(arm.design.inert_variants)
    is_inert &= comparison.verdict not in ("better", "worse")
    if is_inert or not all(map(any, deltas.values())):
        yield (
            "the change has no effect in a model of this depth and context. If it needs more, run "
            "--protocol standard, or raise --layers or --context, and go by that verdict. "
            f"{_TASKS}"
        )
    means = {name: fmean(each) for name, each in deltas.items()}
    best, worst = min(means, key=means.__getitem__), max(means, key=means.__getitem__)
    if min(-means[best], means[worst]) > _CONFLICT:
        yield (
            f"the regimes conflict, with {means[best]:+.3f} in {best} and {means[worst]:+.3f} in "
            f"{worst}. Run --protocol standard, with --tune-lr or a --ladder."
        )
