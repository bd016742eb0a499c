"""The commands that take a trained model: sample and export."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab import TrainedModel, load, option
from gptlab.config import (
    CORE_OPTIONS,
    DeviceConfig,
    Option,
    Registry,
    keys_of,
    options_of,
    parse_into,
)
from gptlab.model import Sampling
from gptlab.support import note
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.export.folder import export_run

_SOURCE = Argument("RUN", "A run's folder, a Hugging Face folder or hf:OWNER/NAME.")


@dataclass(frozen=True)
class LoadOptions:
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


def model_options(*groups: type) -> Callable[[Registry], list[Option]]:
    """Return a function that lists the flags of `groups`, and those that load a model.

    Training's defaults are removed, since they do not apply here.
    """
    return lambda _: [
        dataclasses.replace(each, default=None) if each.key in CORE_OPTIONS else each
        for group in (*groups, LoadOptions, DeviceConfig)
        for each in options_of(group)
    ]


def pop_settings(settings: dict[str, Any], group: type) -> dict[str, Any]:
    """Remove from `settings` the keys that are fields of the dataclass `group`, and return them."""
    return {key: settings.pop(key) for key in keys_of(group) if key in settings}


def load_named(call: Call, settings: dict[str, Any]) -> TrainedModel:
    """Load the model that the command names, removing the settings for that from `settings`."""
    loading = pop_settings(settings, LoadOptions) | pop_settings(settings, DeviceConfig)
    return load(call.arguments[0], plugins=call.plugins, **loading)


@command(
    _SOURCE,
    options=model_options(_SampleOptions, Sampling),
    first=("prompt", "max_tokens", "temperature"),
)
def sample(call: Call) -> None:
    """Generate text that continues a prompt."""
    settings = call.settings()
    prompt = settings.pop("prompt", None)  # as it was typed, even if empty or `None`
    options = parse_into(_SampleOptions, pop_settings(settings, _SampleOptions))
    sampling = pop_settings(settings, Sampling)
    seed, model = parse_into(Sampling, sampling).seed, load_named(call, settings)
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
    _SOURCE, Argument("DIR", "A new or empty folder."), options=lambda _: options_of(LoadOptions)
)
def export(call: Call) -> None:
    """Write a GPT-2, Llama or Mixtral folder that transformers loads."""
    (run, folder), weights = call.arguments, parse_into(LoadOptions, call.typed).weights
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
