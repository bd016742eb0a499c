"""The same trials at other sizes: --ladder's widths, and --multiplier's budgets."""

import dataclasses
from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.api import prepare_run
from gptlab.config import Config
from gptlab.model import build_meta_model, count_params
from gptlab.support import format_count, note
from gptlab.training import lr_multipliers
from gptlab_experiments.study.arms import Arm, pairs
from gptlab_experiments.study.trials import Tables, Trial

_BUDGETS = 0.25, 0.5, 2, 4


def expand_widths(tables: Tables, ladder: Sequence[int]) -> Tables:
    """Each table at each width. At the control's own width it is unchanged, and so is reused."""
    widths = sorted(set(ladder))
    if len(widths) < max(2, len(ladder)):
        raise GptlabError("--ladder takes two or more different widths, such as 48,64,96.")
    rungs = []
    for table in tables:
        for trial in table:
            _check(trial, table[0], widths)
        for width in widths:
            growth = _block_params(table[0], width) / _block_params(table[0], _width(table[0]))
            rungs.append([_at_width(trial, width, growth) for trial in table])
            _warn_of_short_text(rungs[-1])
    return rungs


def at_other_budgets(control: Trial) -> list[Trial]:
    """Each a whole run, with its own warm-up and its own fall."""
    arm, own = control.arm, control.prepared.sampler.steps
    trials = []
    for steps in sorted({max(1, round(own * share)) for share in _BUDGETS} - {own}):
        name = f"{arm.name} for {steps} steps"
        arm.budgets.append(Arm(name, arm.vary, other_rates=arm.other_rates))
        trial = control.for_steps(steps)
        trials.append(dataclasses.replace(trial, arm=arm.budgets[-1], phase="budget"))
    return trials


def _width(trial: Trial) -> int:
    return trial.config.model.width


def _head_size(trial: Trial) -> int:
    return _width(trial) // trial.config.model.heads


def _check(trial: Trial, control: Trial, widths: Sequence[int]) -> None:
    for key in (trial.arm.vary or {}).keys() & {"width", "size"}:
        raise GptlabError(f"Both --ladder and --vary {key} set the width. Keep one.")
    if trial.config.training.init_from:
        raise GptlabError("--ladder changes the width, which --init-from decides. Keep one.")
    if _width(trial) != _width(control):
        raise GptlabError(
            f"--ladder sets every arm's width, but {trial.label} differs from the control in it."
        )
    size = _head_size(trial)
    for width in (width for width in widths if width % size):
        raise GptlabError(
            f"--ladder keeps the head size, which is {size} in {trial.label}, and {width} is no "
            f"multiple of it. Choose widths that are, such as {2 * size},{3 * size},{4 * size}, "
            "or change --heads."
        )


def _widened(trial: Trial, width: int) -> Config:
    return trial.config.but(width=width, heads=width // _head_size(trial))


def _block_params(trial: Trial, width: int) -> int:
    model = build_meta_model(_widened(trial, width), trial.prepared.corpus.vocab_size)
    return count_params(model, None) - count_params(model, ())


def _at_width(trial: Trial, width: int, growth: float) -> Trial:
    vary = (trial.arm.vary or {}) | {"width": width}
    arm = Arm(trial.arm.name, vary, pairs(vary), trial.arm.is_placebo, trial.arm.parts, width)
    if width == _width(trial):
        return dataclasses.replace(trial, arm=arm)
    config, corpus = _widened(trial, width), trial.prepared.corpus
    wide = dataclasses.replace(trial, arm=arm, prepared=prepare_run(config, corpus))
    # The best rate falls about as 1 / width. An init such as μP sees to that by itself.
    rates = [
        {*lr_multipliers(build_meta_model(c, corpus.vocab_size)).values()}
        for c in (trial.config, config)
    ]
    fall = _width(trial) / width if rates[0] == rates[1] else 1
    rate = float(f"{trial.config.training.lr * fall:.4g}")
    return wide.at_rate(rate).for_steps(max(1, round(trial.prepared.sampler.steps * growth)))


def _warn_of_short_text(table: Sequence[Trial]) -> None:
    run, title = table[0].prepared, table[0].arm.title
    if (have := len(run.corpus.train.tokens)) < run.tokens:
        short = f"the text is too short for {title}, which reads it {run.tokens / have:.1f} times"
        note(
            f"Warning: {short} ({format_count(run.tokens)} tokens of {format_count(have)}), so the "
            "trend mixes "
            "size with repetition. Add text, or lower --tokens or the ladder."
        )
        table[0].arm.caveats.append(short)
