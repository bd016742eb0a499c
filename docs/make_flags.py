"""Writes flags.md from the options themselves: python docs/make_flags.py"""

from pathlib import Path

from gptlab.config import flag, format_value
from gptlab.plugins import load_registry
from gptlab_experiments.cli.command import help_text
from gptlab_experiments.cli.dispatch import COMMANDS
from gptlab_experiments.cli.training import train

INTRODUCTION = """# Flags

```sh
run-exp --help
run-exp study --help
```

You will see that command's flags, with the commonest first. This page lists the flags of every
command, and `python docs/make_flags.py` generates it from the same definitions.

Each flag is also a key of a `--config` file, and with underscores a Python keyword. A switch is
turned off with `--no-` before its name, or `=false` after it. Whole numbers may be written `10k`,
`2M` or `1e6`. Training, `study`, `try`, `inspect` and `bench` take the flags of all the
sections up to [Variants](#variants), except that `try` takes no `--task`.
"""


def table(options, registry):
    yield from ["| Flag | Default | Meaning |", "|---|---|---|"]
    for option in options:
        default = "" if option.default is None else f"`{format_value(option.default)}`"
        yield f"| `{flag(option.key)}` | {default} | {help_text(option, registry)} |"
    yield ""


def lines():
    registry = load_registry()
    yield INTRODUCTION
    shared = train.sections(registry)
    only_training = shared.pop("flags")
    for title, options in shared.items():
        if options:
            yield f"## {title.capitalize()}\n"
            yield from table(options, registry)
    yield "## Training alone\n"
    yield from table(only_training, registry)
    everywhere = [option for options in shared.values() for option in options]
    for name, command in COMMANDS.items():
        options = [o for o in command.options(registry).values() if o not in shared["any command"]]
        own = [option for option in options if option not in everywhere]
        borrowed = [f"`{flag(option.key)}`" for option in options if option in everywhere]
        if own or 0 < len(borrowed) < 20:
            yield f"## {name}\n"
            yield from table(own, registry) if own else ()
        if borrowed and name not in ("study", "try", "inspect", "bench"):
            listed = ", ".join(borrowed) if len(borrowed) < 20 else "the slots and their options"
            yield f"From above, it takes {listed}.\n"


def page():
    return "\n".join(lines())


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8", newline="\n")
