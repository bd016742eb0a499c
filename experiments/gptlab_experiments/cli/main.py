"""`run-exp`: from arguments to a command, and from its outcome to an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import cyclopts

from gptlab import GptlabError
from gptlab.plugins import CORE, load_registry
from gptlab.support import note
from gptlab_experiments.catalog import find_experiment
from gptlab_experiments.cli import arguments, checking, comparing, models, training
from gptlab_experiments.collector import quick_start_and_exit


def build_app(words: Sequence[str]) -> tuple[cyclopts.App, list[str]]:
    """The app with the flags of the plugins that `words` name, and `words` as it expects them."""
    words = arguments.with_hyphens(words)
    registry = load_registry(arguments.plugin_files(words))
    for failure in registry.failures:
        note(failure)
    app = cyclopts.App(
        name="run-exp",
        help="Does this change to GPT-2 help? With no command, trains EXPERIMENT.",
        version=CORE.version,
        help_format="plaintext",
        default_parameter=cyclopts.Parameter(negative_iterable=()),
        result_action="return_value",
        exit_on_error=False,
        print_error=False,
        suppress_keyboard_interrupt=False,
    )
    training.add_commands(app, registry)
    models.add_commands(app, registry)
    checking.add_commands(app, registry)
    comparing.add_commands(app, registry, words)
    if words and not words[0].startswith("-") and words[0] not in app:
        # Before parsing, which would only complain of a mistyped command's arguments.
        find_experiment(words[0], other_words=[name for name in app if name[0] != "-"])
    return app, arguments.with_values_attached(words, registry)


def main(words: Sequence[str]) -> int:
    try:
        app, words = build_app(words)
        return int(app(words) or 0)
    except (GptlabError, cyclopts.CycloptsError) as error:
        note(f"error: {error}", any_rank=True)
        return 2
    except KeyboardInterrupt as interruption:
        note(f"Interrupted. {interruption}")
        return 130


def run() -> NoReturn:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows is not UTF-8 by itself
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        with quick_start_and_exit():
            sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:  # `run-exp sample ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
