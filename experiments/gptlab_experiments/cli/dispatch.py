"""From arguments to a command, and from its outcome to an exit status."""

import textwrap
from collections.abc import Callable, Sequence

from gptlab import GptlabError
from gptlab.config import flag, format_value, merge, overrides_of
from gptlab.plugins import library_versions
from gptlab.support import note
from gptlab_experiments.catalog import built_in, find_experiment, is_file
from gptlab_experiments.cli import (
    checking,
    comparing,
    evaluating,
    models,
    scoring,
    training,
    trying,
)

COMMANDS = {
    "resume": training.resume,
    "sample": models.sample,
    "eval": evaluating.evaluate,
    "inspect": training.inspect,
    "bench": training.bench,
    "list": training.list_all,
    "compare": comparing.compare,
    "study": comparing.study,
    "try": trying.try_,
    "board": trying.board,
    "scorecard": scoring.scorecard,
    "report": comparing.report,
    "dashboard": comparing.dashboard,
    "check": checking.check,
    "export": models.export,
}


def parse(words: Sequence[str]) -> Callable[[], int | None]:
    """Parse a command line, and return a function that runs the command or prints its help."""
    first = words[0] if words else ""
    if "--version" in words[: 1 + (first in COMMANDS)]:
        return lambda: print(library_versions()["gptlab"])
    command = COMMANDS.get(first, training.train)
    settings = {}
    if first not in COMMANDS and first[:1] not in ("", "-") and not is_file(first):
        # Looked up first, or a mistyped command would only be told that its flags are unknown.
        settings = merge(overrides_of(find_experiment(first, other_words=COMMANDS)))
    call = command.parse(words[1:] if first in COMMANDS else words, words)
    parser = command.parser(f"run-exp {first}" if first in COMMANDS else "run-exp", call.registry)
    if settings:
        own = " ".join(f"{flag(key)}={format_value(value)}" for key, value in settings.items())
        about = f"{built_in()[first].__doc__}\n\nIt replaces these of the defaults below:\n"
        parser.description = about + textwrap.fill(own, 80, break_on_hyphens=False)
    elif first not in COMMANDS:
        listed = (f"  {name:11}{each.run.__doc__}" for name, each in COMMANDS.items())
        parser.description = "\n".join([str(parser.description), "", "commands:", *listed])
    if {"--help", "-h"} & set(call.arguments):
        return parser.print_help
    parser.parse_args(["--", *call.arguments] if call.arguments else [])
    return lambda: command.run(call)


def main(words: Sequence[str]) -> int:
    """Run a command line and return its exit status: 2 for a user's mistake, 130 if interrupted."""
    try:
        return parse(words)() or 0
    except GptlabError as error:
        note(f"error: {error}", any_rank=True)
        return 2
    except KeyboardInterrupt as interruption:
        note(f"Interrupted. {interruption}")
        return 130
