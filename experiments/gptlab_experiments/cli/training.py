"""The commands that take an experiment or continue one: train, resume, inspect, bench, list."""

import dataclasses
from typing import Any

from gptlab import Experiment, GptlabError, Run
from gptlab.api import configure, resume_run, start_run
from gptlab.config import (
    BUDGETS,
    HUB,
    Config,
    Option,
    Registry,
    flag,
    format_value,
    options_for,
    overrides_of,
)
from gptlab.storage import RunFolder
from gptlab.tools import inspect_model, time_training
from gptlab.training import Machine, is_available
from gptlab_experiments.catalog import built_in, find_experiment
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.cli.comparing import report_study
from gptlab_experiments.study.api import resume_study
from gptlab_experiments.study.plan import is_study, refuse_board

_EXPERIMENT = Argument("EXPERIMENT", "A name from `run-exp list`, or a .py file.", "?", True)
_SIZE_FLAGS = ("data", "size", "vocab_size", "device")
_EXPERIMENT_FLAG = Option("experiment", "experiment", str, True, None, "EXPERIMENT, for a sweep.")


def _config(call: Call) -> tuple[Config, Experiment]:
    """Return the config that a command's experiment and flags give, and that experiment."""
    typed = dict(call.typed)
    names = [*call.arguments, *([typed.pop("experiment")] if "experiment" in typed else [])]
    if len(names) > 1:
        raise GptlabError(f"{' and '.join(names)} both name the experiment. Keep one.")
    experiment = find_experiment(names[0] if names else "baseline")
    overrides = overrides_of(experiment), [call.from_file, typed]
    return configure(experiment.name, *overrides, call.registry), experiment


def _completed_config(call: Call) -> Config:
    """Return the command's config, with the settings that its experiment fits to the machine."""
    config, experiment = _config(call)
    # `inspect` also describes runs for a device that is not here, or with no text yet.
    if config.data.data and is_available(config.machine.device):
        return experiment.complete(config, Machine.choose(config.machine))
    return config


@command(
    _EXPERIMENT,
    options=lambda registry: [_EXPERIMENT_FLAG, *registry.options.values()],
    first=("data", "size", "steps", "minutes", "norm", "ffn", "pos", "attn", "plugin", "out"),
    examples=(
        "baseline",
        "--pos rope --attn gqa+window --ffn moe@1%2    # + stacks, and @ picks layers",
        "writer --data my-writing/",
        "study baseline rope --protocol quick",
    ),
)
def train(call: Call) -> int:
    """Does this change to GPT-2 help? With no command, trains EXPERIMENT, by default baseline."""
    config, experiment = _config(call)
    return _report_run(start_run(config, complete=experiment.complete), call)


def _resume_options(registry: Registry) -> list[Option]:
    """Return the flags of `resume`. A budget is accepted only to explain how to train longer."""
    refused = "Refused, with the command that trains longer."
    budgets = [dataclasses.replace(registry.options[key], help=refused) for key in BUDGETS]
    # Training's defaults are removed, since the run keeps its own values.
    own = [dataclasses.replace(o, default=None) for o in registry.options.values() if o.resumable]
    moved = "Where the run's text has moved to."
    return [*(dataclasses.replace(o, help=moved) if o.key == "data" else o for o in own), *budgets]


@command(
    Argument("RUN", "A run's or a study's folder."),
    options=_resume_options,
    first=("data", "device", "plugin"),
)
def resume(call: Call) -> int:
    """Continue a run from its last checkpoint, or a study from its plan."""
    folder = RunFolder(*call.arguments)
    refuse_board(folder.path)
    if is_study(folder.path):
        return report_study(resume_study(folder.path, call.settings(), call.registry), call)
    return _report_run(resume_run(folder, call.settings(), call.registry), call)


def _report_run(run: Run, call: Call) -> int:
    """Print a run's summary, and return the exit status: 0 if it finished, or else 1."""
    call.show(run.summary | {"folder": str(run.folder)}, printing.print_summary)
    return 0 if run.outcome.status == "finished" else 1


@command(
    dataclasses.replace(_EXPERIMENT, help=f"{_EXPERIMENT.help} Or a model, as for --init-from."),
    options=lambda registry: registry.options.values(),
    first=_SIZE_FLAGS,
)
def inspect(call: Call) -> None:
    """Show a model's parameters, shapes, costs and memory, without training it."""
    for name in (name for name in call.arguments if name not in built_in()):
        if name.startswith(HUB) or RunFolder(name).config.is_file():
            call = dataclasses.replace(call, arguments=[], typed={"init_from": name} | call.typed)
    call.show(
        inspect_model(_completed_config(call), "data" in call.settings()),
        printing.print_inspection,
    )


@command(_EXPERIMENT, options=lambda registry: registry.options.values(), first=_SIZE_FLAGS)
def bench(call: Call) -> None:
    """Time the training step, against this device's measured peak."""
    call.show(
        time_training(_completed_config(call), "data" in call.settings()), printing.print_bench
    )


@command()
def list_all(call: Call) -> None:
    """Show the experiments, the protocols, and the variants with their options and origin."""
    registry = call.registry
    experiments = [
        {"name": name, "help": _first_line(file.__doc__)} for name, file in built_in().items()
    ]
    protocols = [{"name": p.name, "help": _first_line(p.help)} for p in registry.protocols.values()]
    variants: list[dict[str, Any]] = [
        {
            "slot": variant.slot,
            "name": variant.name,
            "origin": str(registry.origin(variant)),
            "help": _first_line(variant.build.__doc__),
            "options": {flag(option.key): option.default for option in options_for(variant)},
        }
        for variant in registry
    ]
    if call.json:
        listed = {"experiments": experiments, "protocols": protocols, "variants": variants}
        printing.print_json(listed | {"failures": registry.failures})
        return
    for title, named in (("Experiments", experiments), ("Protocols", protocols)):
        printing.print_table(title, ("", ""), [list(row.values()) for row in named])
    rows = [
        (
            f"{flag(variant['slot'])} {variant['name']}",
            "\n".join(
                f"{k} {'auto' if v is None else format_value(v)}"
                for k, v in variant["options"].items()
            ),
            variant["origin"],
            variant["help"],
        )
        for variant in variants
    ]
    printing.print_table("Variants", ("variant", "options", "origin", "what it computes"), rows)


def _first_line(text: str | None) -> str:
    """Return the first line of a docstring, or an empty string if there is none."""
    return (text or "").strip().partition("\n")[0]
