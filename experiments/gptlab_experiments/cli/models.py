"""The commands that take a trained model: sample, eval and export."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter, validators

import gptlab
from gptlab.config import (
    DeviceConfig,
    Option,
    ReadingConfig,
    Registry,
    keys_of,
    options_of,
    parse_into,
)
from gptlab.model import Sampling
from gptlab.support import note
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.flags import NO_COMMON, Common, flags_for, with_flags
from gptlab_experiments.export.folder import export_run

Source = Annotated[str, Parameter(help="A run folder, a GPT-2 folder or hf:OWNER/NAME.")]
Weights = Annotated[Literal["last", "best"], Parameter(help="The final or best-validating ones.")]
_MACHINE = tuple(keys_of(DeviceConfig))


def add_commands(app: App, registry: Registry) -> None:
    def sample(
        run: Source,
        /,
        *,
        prompt: Annotated[
            str | None,
            Parameter(
                allow_leading_hyphen=True, help="Text to continue. Without it, a terminal asks."
            ),
        ] = None,
        samples: Annotated[
            int,
            Parameter(
                validator=validators.Number(gt=0), help="How many to draw, at successive seeds."
            ),
        ] = 1,
        copied: Annotated[
            bool,
            Parameter(
                negative=(), help="Report the longest stretch copied from the training text."
            ),
        ] = False,
        weights: Weights = "last",
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> None:
        """Continue a prompt."""
        settings = common.settings(flags)
        data = settings.pop("data", None)
        machine = _take(settings, _MACHINE)
        seed = parse_into(Sampling, settings).seed
        model = gptlab.load(run, weights, plugins=common.plugins(), **machine)
        asks = prompt is None and not common.json and sys.stdin.isatty()
        for text in _typed_prompts() if asks else [prompt or ""]:
            drawn = []
            for index in range(samples):
                pieces = model.stream(
                    text, **settings | {"seed": None if seed is None else seed + index}
                )
                continuation = "".join(pieces) if common.json else _echo(text, pieces, index)
                drawn.append({"text": text + continuation})
                if copied:
                    copy = drawn[-1]["longest_copy"] = model.longest_copy(continuation, data)
                    note(f"Longest copy from the training text, {len(copy)} characters: {copy!r}")
            if common.json:
                printing.print_json(drawn[0] | {"samples": drawn})

    def eval(
        run: Source,
        /,
        *,
        on: Annotated[
            Literal["val", "test"] | None,
            Parameter(help="The run's own split; val by default. --data alone scores all of that."),
        ] = None,
        weights: Weights = "last",
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> None:
        """Score a model on its validation or test split, or on other text."""
        # A file's data is the training text, and scoring all of that would flatter the model.
        settings = common.settings(flags, only_typed=keys_of(ReadingConfig))
        model = gptlab.load(run, weights, plugins=common.plugins(), **_take(settings, _MACHINE))
        score = model.evaluate(on, **settings)
        if common.json:
            printing.print_json(score)
            return
        names = {"loss": "loss", "perplexity": "perplexity", "bpb": "bits per byte"}
        title = f"{score['tokens']:,} tokens at context {score['context']}"
        printing.print_pairs(
            title, {name: printing.number(score[key]) for key, name in names.items()}
        )

    @app.command
    def export(
        run: Source,
        folder: Annotated[Path, Parameter(help="A new or empty folder.")],
        /,
        *,
        weights: Weights = "last",
        common: Common = NO_COMMON,
    ) -> None:
        """Write a GPT-2, Llama or Mixtral folder that transformers loads."""
        written = export_run(run, folder, common.registry(), weights)
        if common.json:
            printing.print_json(written)
        else:
            printing.print_text(f"Wrote {written['folder']} as {written['architecture']}.")

    def core(*keys: str) -> list[Option]:
        """Without their defaults, which here are the run's own."""
        return [dataclasses.replace(registry.options[key], default=None) for key in keys]

    moved = dataclasses.replace(*core("data"), help="For --copied: where the text has moved to.")
    sampling = [*options_of(Sampling), moved, *core(*_MACHINE)]
    app.command(with_flags(sample, flags_for(sampling, registry, grouped=False)))
    scoring = core(*keys_of(ReadingConfig), "context", *_MACHINE)
    app.command(with_flags(eval, flags_for(scoring, registry, grouped=False)))


def _take(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings.pop(key) for key in keys if key in settings}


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
    printing.print_text("---\n" * bool(index) + prompt, end="")
    seen = []
    for piece in pieces:
        printing.print_text(piece, end="")
        seen.append(piece)
    printing.print_text()
    return "".join(seen)
