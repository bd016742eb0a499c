"""The same trials at other sizes: a protocol's regimes, --ladder and --multiplier."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from gptlab import GptlabError
from gptlab.api import kept_weights_fingerprint, prepare_run, text_fingerprints
from gptlab.config import Config, options_for
from gptlab.model import build_meta_model, count_params
from gptlab.plugins import KEPT_WEIGHTS_INPUT
from gptlab.support import format_count, note
from gptlab.training import lr_multipliers
from gptlab_experiments.study.arms import Arm, format_settings
from gptlab_experiments.study.regimes import Regime, regimes_of
from gptlab_experiments.study.trials import Trial, TrialGroups, overridden_keys

_BUDGET_FACTORS = 0.25, 0.5, 2, 4


def rescale(trial: Trial, regime: Regime, recounts: bool = True) -> Trial:
    """Return the trial with the regime's factors applied. Factors of 1 leave its key the same.

    Unless it `recounts`, the trial keeps the cost of its first shape.
    """
    training, steps = trial.config.training, trial.prepared.batches.steps
    if (config := _reshape(trial.config, regime)) is not trial.config:
        run = trial.prepared
        run = (
            prepare_run(config, run.corpus) if recounts else dataclasses.replace(run, config=config)
        )
        inputs = {**trial.inputs, **text_fingerprints(run)}  # a task's depend on the context
        if inputs.pop(KEPT_WEIGHTS_INPUT, None):  # another shape has more or fewer of them
            inputs |= kept_weights_fingerprint(run, quietly=True)
        trial = dataclasses.replace(trial, prepared=run, inputs=inputs)
    if regime.lr != 1:
        trial = trial.with_lr(float(f"{training.lr * regime.lr:.12g}"))
    return trial.with_steps(_times(steps, regime.tokens))


def apply_protocol(groups: TrialGroups, folds: int | None) -> TrialGroups:
    """Return the trials with the control's regimes, and the keys of its protocol that they set.

    Raise if an arm cannot run in one of the regimes.
    """
    control = groups[0][0]
    regimes, protocol = _regimes(control), control.config.training.protocol
    if any(_regimes(group[0]) != regimes for group in groups):
        raise GptlabError("These protocols have different regimes. Run a study under each.")
    for trial in itertools.chain(*groups):
        _check_regimes(trial, regimes)
    cycle = tuple(regime for regime in regimes for _ in range(folds or 1))
    return [
        [t.with_design(regimes=cycle, overridden=overridden_keys(t, protocol)) for t in group]
        for group in groups
    ]


def largest_config(trial: Trial) -> Config:
    """Return the trial's config with the most layers and the longest context of its regimes."""
    regimes = trial.arm.regimes or (Regime(),)
    layers, context = max(r.layers for r in regimes), max(r.context for r in regimes)
    return _reshape(trial.config, Regime(layers=layers, context=context))


def expand_widths(groups: TrialGroups, ladder: Sequence[int]) -> TrialGroups:
    """Return a copy of each group at each model width in `ladder`.

    At the control's own width the trials are unchanged, so their runs can be reused.
    """
    widths = sorted(set(ladder))
    if len(widths) < max(2, len(ladder)):
        raise GptlabError("--ladder takes two or more different widths, such as 48,64,96.")
    expanded = []
    for group in groups:
        control = group[0]
        for trial in group:
            _check_can_resize(trial, control, widths)
        for width in widths:
            growth = _block_params(control, width) / _block_params(control, _width(control))
            resized = [_at_width(trial, width, growth) for trial in group]
            expanded.append([_warn_if_text_repeats(resized[0]), *resized[1:]])
    return expanded


def trials_at_other_budgets(control: Trial) -> list[Trial]:
    """Return the control with ¼, ½, 2 and 4 times its steps, each with a whole schedule."""
    own_steps = control.prepared.batches.steps
    budgets = {_times(own_steps, factor) for factor in _BUDGET_FACTORS} - {own_steps}
    return [
        dataclasses.replace(
            control.with_steps(steps),
            arm=Arm(
                f"{control.arm.name} for {steps} steps",
                control.arm.vary,
                regimes=control.arm.regimes,
                tuned=control.arm.tuned,
            ),
            alternatives=[
                each.with_steps(_times(each.prepared.batches.steps, steps / own_steps))
                for each in control.alternatives
            ],
            phase="budget",
        )
        for steps in sorted(budgets)
    ]


def _times(count: int, factor: float) -> int:
    """Return the positive whole number nearest to `count` · `factor`."""
    return max(1, round(count * factor))


def _regimes(trial: Trial) -> tuple[Regime, ...]:
    """Return the regimes of the trial's protocol, if it has any."""
    name = trial.config.training.protocol
    return regimes_of(trial.config.registry.protocol(name)) if name else ()


def _check_regimes(trial: Trial, regimes: Sequence[Regime]) -> None:
    """Raise unless the trial can run in each of its control's `regimes`."""
    for regime in regimes:
        where = f"{trial.label} cannot run in its protocol's regime {regime.name}"
        is_reshaped = (regime.layers, regime.heads, regime.width) != (1, 1, 1) or regime.context > 1
        if is_reshaped and trial.config.training.init_from:
            raise GptlabError(f"{where}, since --init-from decides the shape. Drop one of them.")
        try:
            rescale(trial, regime)  # for its errors, such as a text that is too short
        except GptlabError as error:
            raise GptlabError(f"{where}. {error}") from None


def _reshape(config: Config, regime: Regime) -> Config:
    """Return `config` with the regime's model, or itself if the regime leaves that alone."""
    model, changes = config.model, dict[str, Any]()
    if regime.layers != 1:
        changes["layers"] = _times(model.layers, regime.layers)
    if (regime.width, regime.heads) != (1, 1):
        # An init's options describe the base model that it scales from, which all widths share.
        for init in (variant for variant in config.variants if variant.slot == "init"):
            changes |= {each.key: config.settings[each.key] for each in options_for(init)}
        heads = _times(model.heads, regime.heads)
        changes |= {"heads": heads, "width": heads * _times(model.width, regime.width / heads)}
        if model.ffn_width:
            changes["ffn_width"] = _times(model.ffn_width, regime.width)
    if regime.context != 1:
        changes["context"] = _times(model.context, regime.context)
        changes["batch_size"] = _times(config.training.batch_size, 1 / regime.context)
    if regime.init_std != 1:
        changes["init_std"] = float(f"{model.init_std * regime.init_std:.12g}")
    return config.but(**changes) if changes else config


def _width(trial: Trial) -> int:
    """Return the width of the trial's model."""
    return trial.config.model.width


def _head_size(trial: Trial) -> int:
    """Return the size of one attention head in the trial's model."""
    return _width(trial) // trial.config.model.heads


def _check_can_resize(trial: Trial, control: Trial, widths: Sequence[int]) -> None:
    """Raise if something else sets the trial's width, or its head size does not divide `widths`."""
    if keys := sorted((trial.arm.vary or {}).keys() & {"width", "size"}):
        raise GptlabError(f"Both --ladder and --vary {keys[0]} set the width. Keep one.")
    if trial.config.training.init_from:
        raise GptlabError("--ladder changes the width, which --init-from decides. Keep one.")
    if _width(trial) != _width(control):
        raise GptlabError(
            f"--ladder sets every arm's width, but that of {trial.label} differs from the "
            "control's. Pass --width as a flag instead, or drop --ladder."
        )
    size = _head_size(trial)
    if indivisible := [width for width in widths if width % size]:
        raise GptlabError(
            f"--ladder keeps the head size, which is {size} in {trial.label}, and {indivisible[0]} "
            f"is no multiple of it. Choose widths that are, such as {2 * size},{3 * size},"
            f"{4 * size}, or change --heads."
        )


def _ladder_regime(trial: Trial, width: int, growth: float = 1) -> Regime:
    """Return the regime that takes the trial to `width`, with as many heads as keep their size."""
    factor = width / _width(trial)
    return Regime(heads=factor, width=factor, tokens=growth)


def _block_params(trial: Trial, width: int) -> int:
    """Return how many parameters the transformer blocks of the trial's model have at `width`."""
    config = _reshape(trial.config, _ladder_regime(trial, width))
    model = build_meta_model(config, trial.prepared.corpus.vocab_size)
    return count_params(model, None) - count_params(model, ())


def _at_width(trial: Trial, width: int, growth: float) -> Trial:
    """Return the trial at `width`, with `growth` times the steps and a learning rate to suit."""
    vary = (trial.arm.vary or {}) | {"width": width}
    trial = trial.with_design(vary=vary, title=format_settings(vary), ladder_width=width)
    if width == _width(trial):
        return trial
    regime = _ladder_regime(trial, width, growth)
    # The best learning rate falls about as 1 / width. An init such as μP scales it by itself.
    before, after = (
        set(lr_multipliers(build_meta_model(each, trial.prepared.corpus.vocab_size)).values())
        for each in (trial.config, _reshape(trial.config, regime))
    )
    lr_factor = _width(trial) / width if before == after else 1
    lr = float(f"{trial.config.training.lr * lr_factor:.4g}")
    return rescale(trial, regime).with_lr(lr)


def _warn_if_text_repeats(control: Trial) -> Trial:
    """Warn if the control trains for over one epoch, and return it with that as a caveat."""
    needed, available = control.prepared.tokens, len(control.prepared.corpus.train.tokens)
    if control.prepared.epochs() <= 1:
        return control
    caveat = (
        f"the text is too short for {control.arm.title}, which reads it "
        f"{needed / available:.1f} times"
    )
    note(
        f"warning: {caveat} ({format_count(needed)} tokens of {format_count(available)}), so the "
        "trend mixes size with repetition. Add text, or lower --tokens or the ladder."
    )
    return control.with_caveats([caveat])
