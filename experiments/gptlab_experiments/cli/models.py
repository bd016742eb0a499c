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
from gptlab_experiments.cli.comparing import picture_in
from gptlab_experiments.export.folder import export_run
from gptlab_experiments.study.plan import is_study
from gptlab_experiments.study.rescoring import rescore

_SOURCE = Argument("RUN", "A run folder, a GPT-2 folder or hf:OWNER/NAME.")


@dataclass(frozen=True)
class _Loading:
    weights: Literal["last", "best"] = option("last", "The final or the best-validating ones.")


@dataclass(frozen=True)
class _Drawing:
    prompt: str | None = option(None, "Text to continue. Without it, a terminal asks.")
    samples: int = option(1, "How many to draw, at successive seeds.", above=0)
    copied: bool = option(False, "Report the longest stretch copied from the training text.")
    data: tuple[str, ...] | None = option(None, "For --copied: where the text has moved to.")


@dataclass(frozen=True)
class _Scoring:
    on: Literal["val", "test"] | None = option(
        None, "The run's own split; val by default. --data alone scores all of that."
    )
    context: int | None = option(None, "Tokens in a window; the run's own by default.")
    by_position: bool = option(False, "Also give the loss at each position, as for a study.")


@dataclass(frozen=True)
class _Rescoring:
    control: str | None = option(None, "For a study: another arm to compare with.")
    out: str | None = option(None, "For a study: the picture, or a folder for it; its own.")


def _options(*groups: type) -> Callable[[Registry], list[Option]]:
    """Without training's defaults, which do not apply here."""
    return lambda _: [
        dataclasses.replace(each, default=None) if each.key in CORE_OPTIONS else each
        for group in (*groups, _Loading, DeviceConfig)
        for each in options_of(group)
    ]


def _take(settings: dict[str, Any], group: type) -> dict[str, Any]:
    return {key: settings.pop(key) for key in keys_of(group) if key in settings}


def _load(call: Call, settings: dict[str, Any]) -> TrainedModel:
    loading = _take(settings, _Loading) | _take(settings, DeviceConfig)
    return load(call.arguments[0], plugins=call.plugins, **loading)


@command(
    _SOURCE, options=_options(_Drawing, Sampling), first=("prompt", "max_tokens", "temperature")
)
def sample(call: Call) -> None:
    """Continue a prompt."""
    settings = call.settings()
    prompt = settings.pop("prompt", None)  # as it was typed, even if empty or `None`
    drawing = parse_into(_Drawing, _take(settings, _Drawing))
    sampling = _take(settings, Sampling)
    seed, model = parse_into(Sampling, sampling).seed, _load(call, settings)
    asks = prompt is None and not call.json and sys.stdin.isatty()
    for text in _typed_prompts() if asks else [str(prompt or "")]:
        drawn = []
        for index in range(drawing.samples):
            pieces = model.stream(
                text, **sampling | {"seed": None if seed is None else seed + index}
            )
            continuation = "".join(pieces) if call.json else _echo(text, pieces, index)
            drawn.append({"text": text + continuation})
            if drawing.copied:
                copy = drawn[-1]["longest_copy"] = model.longest_copy(continuation, drawing.data)
                note(f"Longest copy from the training text, {len(copy)} characters: {copy!r}")
        if call.json:
            printing.print_json(drawn[0] | {"samples": drawn})


@command(
    Argument("RUN", "A run, a study, a GPT-2 folder or hf:OWNER/NAME."),
    options=_options(_Scoring, ReadingConfig, _Rescoring),
    first=("data", "on"),
)
def evaluate(call: Call) -> None:
    """Score a model, or all of a study's, on its validation or test split or on other text."""
    # A file's data is the training text, and scoring all of that would flatter the model.
    settings = call.settings(only_typed=[*keys_of(ReadingConfig), "out"])
    for_study, folder = _take(settings, _Rescoring), Path(call.arguments[0]).expanduser()
    if not is_study(folder):
        for key in for_study:
            raise GptlabError(f"{flag(key)} applies to a study, and {folder} is not one.")
        model = _load(call, settings)
        scoring = parse_into(_Scoring, _take(settings, _Scoring))
        return call.show(model.evaluate(**vars(scoring), **settings), printing.print_score)
    asked, loading = parse_into(_Rescoring, for_study), _take(settings, _Loading)
    loading |= _take(settings, DeviceConfig)
    scoring = parse_into(_Scoring, _take(settings, _Scoring) | {"by_position": True})

    def score(run: Run) -> dict[str, Any]:
        model = Run(run.folder, _registry=call.registry).load(**loading)
        return model.evaluate(**vars(scoring), **settings)

    split = scoring.on or (None if settings.get("data") else "val")
    picture = picture_in(asked.out or folder, "positions.png")
    answer = rescore(folder, score, split, asked.control, picture, call.registry)
    call.show(answer, printing.print_rescored)
    return note(f"Loss by position: {picture}")


@command(_SOURCE, Argument("DIR", "A new or empty folder."), options=lambda _: options_of(_Loading))
def export(call: Call) -> None:
    """Write a GPT-2, Llama or Mixtral folder that transformers loads."""
    (run, folder), weights = call.arguments, parse_into(_Loading, call.typed).weights
    written = export_run(run, Path(folder), call.registry, weights)
    call.show(
        written, lambda _: printing.print_text(f"Wrote {folder} as {written['architecture']}.")
    )


def _typed_prompts() -> Iterator[str]:
    note("Type a prompt and press Enter. Ctrl-D or Ctrl-C ends.")
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            printing.print_text()
            return


def _echo(prompt: str, pieces: Iterator[str], index: int) -> str:
    """Print the continuation as it is drawn, and return it."""
    printing.print_text("---\n" * bool(index) + prompt, end="", exactly=True)
    seen = []
    for piece in pieces:
        printing.print_text(piece, end="", exactly=True)
        seen.append(piece)
    printing.print_text()
    return "".join(seen)
