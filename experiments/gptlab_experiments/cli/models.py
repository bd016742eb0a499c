"""The commands that take a trained model: sample, eval and export."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab import GptlabError, Run, TrainedModel, load, option
from gptlab.config import (
    CORE_OPTIONS,
    DeviceConfig,
    Option,
    ReadingConfig,
    Registry,
    flag,
    keys_of,
    options_of,
    parse_into,
)
from gptlab.model import Sampling
from gptlab.support import note
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.cli.comparing import plot_path
from gptlab_experiments.export.folder import export_run
from gptlab_experiments.study.plan import is_study
from gptlab_experiments.study.rescoring import rescore

_SOURCE = Argument("RUN", "A run's folder, a Hugging Face folder or hf:OWNER/NAME.")


@dataclass(frozen=True)
class _LoadOptions:
    weights: Literal["last", "best"] = option(
        "last", "Use the last weights, or those with the lowest validation loss."
    )


@dataclass(frozen=True)
class _SampleOptions:
    prompt: str | None = option(None, "Text to continue. Without it, a terminal asks.")
    samples: int = option(1, "How many samples to generate, at successive seeds.", above=0)
    copied: bool = option(
        False, "Report the longest passage that is copied from the training text."
    )
    data: tuple[str, ...] | None = option(None, "For --copied: where the text has moved to.")


@dataclass(frozen=True)
class _EvalOptions:
    on: Literal["val", "test"] | None = option(
        None,
        "Score this split of the run's text; val by default. --data alone scores all of that text.",
    )
    context: int | None = option(None, "The sequence length; the run's own by default.")
    by_position: bool = option(False, "Also give the loss at each position, as for a study.")


@dataclass(frozen=True)
class _StudyEvalOptions:
    control: str | None = option(None, "For a study: another arm to compare with.")
    out: str | None = option(
        None, "For a study: the plot's file, or a folder for it; the study's by default."
    )


def _options(*groups: type) -> Callable[[Registry], list[Option]]:
    """Return a function that lists the flags of `groups`, and those that load a model.

    Training's defaults are removed, since they do not apply here.
    """
    return lambda _: [
        dataclasses.replace(each, default=None) if each.key in CORE_OPTIONS else each
        for group in (*groups, _LoadOptions, DeviceConfig)
        for each in options_of(group)
    ]


def _pop_settings(settings: dict[str, Any], group: type) -> dict[str, Any]:
    """Remove from `settings` the keys that are fields of the dataclass `group`, and return them."""
    return {key: settings.pop(key) for key in keys_of(group) if key in settings}


def _load(call: Call, settings: dict[str, Any]) -> TrainedModel:
    """Load the model that the command names, removing the settings for that from `settings`."""
    loading = _pop_settings(settings, _LoadOptions) | _pop_settings(settings, DeviceConfig)
    return load(call.arguments[0], plugins=call.plugins, **loading)


@command(
    _SOURCE,
    options=_options(_SampleOptions, Sampling),
    first=("prompt", "max_tokens", "temperature"),
)
def sample(call: Call) -> None:
    """Generate text that continues a prompt."""
    settings = call.settings()
    prompt = settings.pop("prompt", None)  # as it was typed, even if empty or `None`
    options = parse_into(_SampleOptions, _pop_settings(settings, _SampleOptions))
    sampling = _pop_settings(settings, Sampling)
    seed, model = parse_into(Sampling, sampling).seed, _load(call, settings)
    is_interactive = prompt is None and not call.json and sys.stdin.isatty()
    for text in _typed_prompts() if is_interactive else [str(prompt or "")]:
        samples = []
        for index in range(options.samples):
            pieces = model.stream(
                text, **sampling | {"seed": None if seed is None else seed + index}
            )
            continuation = "".join(pieces) if call.json else _print_stream(text, pieces, index)
            samples.append({"text": text + continuation})
            if options.copied:
                copy = samples[-1]["longest_copy"] = model.longest_copy(continuation, options.data)
                note(f"Longest copy from the training text, {len(copy)} characters: {copy!r}")
        if call.json:
            printing.print_json(samples[0] | {"samples": samples})


@command(
    Argument("RUN", "A run, a study, a Hugging Face folder or hf:OWNER/NAME."),
    options=_options(_EvalOptions, ReadingConfig, _StudyEvalOptions),
    first=("data", "on"),
)
def evaluate(call: Call) -> None:
    """Score a model, or all of a study's, on its validation or test split or on other text."""
    # The --config file's data is the training text, and scoring on it would flatter the model.
    settings = call.settings(only_typed=[*keys_of(ReadingConfig), "out"])
    study_settings = _pop_settings(settings, _StudyEvalOptions)
    folder = Path(call.arguments[0]).expanduser()
    if is_study(folder):
        _evaluate_study(folder, parse_into(_StudyEvalOptions, study_settings), settings, call)
        return
    if study_settings:
        key = next(iter(study_settings))
        raise GptlabError(f"{flag(key)} applies to a study, and {folder} is not one.")
    model = _load(call, settings)
    scoring = parse_into(_EvalOptions, _pop_settings(settings, _EvalOptions))
    call.show(model.evaluate(**vars(scoring), **settings), printing.print_score)


def _evaluate_study(
    folder: Path, options: _StudyEvalOptions, settings: dict[str, Any], call: Call
) -> None:
    """Score every run of the study in `folder` as `settings` say, and print the new verdicts."""
    loading = _pop_settings(settings, _LoadOptions) | _pop_settings(settings, DeviceConfig)
    scoring = parse_into(_EvalOptions, _pop_settings(settings, _EvalOptions))

    def score(run: Run) -> dict[str, Any]:
        """Load a run's weights and evaluate them."""
        model = Run(run.folder, _registry=call.registry).load(**loading)
        own = scoring if run.settings["task"] else dataclasses.replace(scoring, by_position=True)
        return model.evaluate(**vars(own), **settings)

    split = scoring.on or (None if settings.get("data") else "val")
    plot = plot_path(options.out or folder, "positions.png")
    results = rescore(folder, score, split, options.control, plot, call.registry)
    call.show(results, printing.print_eval_results)
    if results.plot:
        note(f"Loss by position: {plot}")


@command(
    _SOURCE, Argument("DIR", "A new or empty folder."), options=lambda _: options_of(_LoadOptions)
)
def export(call: Call) -> None:
    """Write a GPT-2, Llama or Mixtral folder that transformers loads."""
    (run, folder), weights = call.arguments, parse_into(_LoadOptions, call.typed).weights
    written = export_run(run, Path(folder), call.registry, weights)
    call.show(
        written, lambda _: printing.print_text(f"Wrote {folder} as {written['architecture']}.")
    )


def _typed_prompts() -> Iterator[str]:
    """Yield each prompt that the user types, until Ctrl-D or Ctrl-C."""
    note("Type a prompt and press Enter. Ctrl-D or Ctrl-C ends.")
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            printing.print_text()
            return


def _print_stream(prompt: str, pieces: Iterator[str], index: int) -> str:
    """Print sample number `index` piece by piece as it is generated, and return its text."""
    printing.print_text("---\n" * bool(index) + prompt, end="", exactly=True)
    seen = []
    for piece in pieces:
        printing.print_text(piece, end="", exactly=True)
        seen.append(piece)
    printing.print_text()
    return "".join(seen)
