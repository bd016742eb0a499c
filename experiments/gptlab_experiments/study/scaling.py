"""The same trials at other sizes: the widths of --ladder, and the budgets of --multiplier."""

import dataclasses
from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.api import prepare_run
from gptlab.config import Config, options_for
from gptlab.model import build_meta_model, count_params
from gptlab.support import format_count, note
from gptlab.training import lr_multipliers
from gptlab_experiments.study.arms import Arm, format_settings
from gptlab_experiments.study.trials import Trial, TrialGroups

_BUDGET_FACTORS = 0.25, 0.5, 2, 4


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
            resized = [_resize(trial, width, growth) for trial in group]
            expanded.append([_warn_if_text_repeats(resized[0]), *resized[1:]])
    return expanded


def trials_at_other_budgets(control: Trial) -> list[Trial]:
    """Return the control with ¼, ½, 2 and 4 times its steps, each with a whole schedule."""
    own_steps = control.prepared.sampler.steps
    budgets = {max(1, round(own_steps * factor)) for factor in _BUDGET_FACTORS} - {own_steps}
    return [
        dataclasses.replace(
            control.with_steps(steps),
            arm=Arm(f"{control.arm.name} for {steps} steps", control.arm.vary),
            phase="budget",
        )
        for steps in sorted(budgets)
    ]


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


def _config_at_width(trial: Trial, width: int) -> Config:
    """Return the trial's config at `width`, with as many heads as keep the head size."""
    config = trial.config
    # An init's options describe the base model that it scales from, which every width must share.
    inits = [variant for variant in config.variants if variant.slot == "init"]
    base = {each.key: config.settings[each.key] for init in inits for each in options_for(init)}
    return config.but(**base, width=width, heads=width // _head_size(trial))


def _block_params(trial: Trial, width: int) -> int:
    """Return how many parameters the transformer blocks of the trial's model have at `width`."""
    model = build_meta_model(_config_at_width(trial, width), trial.prepared.corpus.vocab_size)
    return count_params(model, None) - count_params(model, ())


def _resize(trial: Trial, width: int, growth: float) -> Trial:
    """Return the trial at `width`, with `growth` times the steps and a learning rate to suit."""
    vary = (trial.arm.vary or {}) | {"width": width}
    arm = dataclasses.replace(trial.arm, vary=vary, title=format_settings(vary), ladder_width=width)
    if width == _width(trial):
        return dataclasses.replace(trial, arm=arm)
    config, corpus = _config_at_width(trial, width), trial.prepared.corpus
    resized = dataclasses.replace(trial, arm=arm, prepared=prepare_run(config, corpus))
    # The best learning rate falls about as 1 / width. An init such as μP scales it by itself.
    before, after = (
        set(lr_multipliers(build_meta_model(each, corpus.vocab_size)).values())
        for each in (trial.config, config)
    )
    lr_factor = _width(trial) / width if before == after else 1
    lr = float(f"{trial.config.training.lr * lr_factor:.4g}")
    return resized.with_lr(lr).with_steps(max(1, round(trial.prepared.sampler.steps * growth)))


def _warn_if_text_repeats(control: Trial) -> Trial:
    """Warn if the control trains for over one epoch, and return it with that as a caveat."""
    needed, available = control.prepared.tokens, len(control.prepared.corpus.train.tokens)
    if needed <= available:
        return control
    caveat = (
        f"the text is too short for {control.arm.title}, which reads it "
        f"{needed / available:.1f} times"
    )
    note(
        f"Warning: {caveat} ({format_count(needed)} tokens of {format_count(available)}), so the "
        "trend mixes size with repetition. Add text, or lower --tokens or the ladder."
    )
    return control.with_caveats([caveat])
