"""The commands that take an experiment or continue one: train, resume, inspect, bench, list."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from gptlab import Run
from gptlab.api import configure, layers_of, resume_run, start_run
from gptlab.config import Config, Registry, flag, options_for, show
from gptlab.storage import RunFolder
from gptlab.tools import inspect_model, time_training
from gptlab_experiments.catalog import built_in, find_experiment
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.comparing import report_study
from gptlab_experiments.cli.flags import NO_COMMON, Common, flags_for, with_flags
from gptlab_experiments.study.asking import ask
from gptlab_experiments.study.plan import is_study

ExperimentName = Annotated[str, Parameter(help="A name from `run-exp list`, or a .py file.")]


def add_commands(app: App, registry: Registry) -> None:
    def request(name: str, common: Common, flags: Any) -> Config:
        experiment = find_experiment(name)
        registry = common.registry(experiment)
        own = layers_of(experiment)
        return configure(experiment.name, own, common.layers(flags), registry)

    def train(
        experiment: ExperimentName = "baseline", *, flags: Any = None, common: Common = NO_COMMON
    ) -> int:
        return _report(start_run(request(experiment, common, flags)), common)

    def resume(run: Path, /, *, flags: Any = None, common: Common = NO_COMMON) -> int:
        """Continue a run from its last checkpoint, or a study from its plan."""
        settings, registry = common.settings(flags), common.registry()
        if is_study(run):
            return report_study(ask([], [settings | {"out": run}], registry, ""), common)
        return _report(resume_run(RunFolder(run), settings, registry), common)

    def inspect(
        experiment: ExperimentName = "baseline", /, *, flags: Any = None, common: Common = NO_COMMON
    ) -> None:
        """Show a model's parameters, shapes, costs and memory, without training it."""
        config = request(experiment, common, flags)
        found = inspect_model(config, "data" in common.settings(flags))
        (printing.print_json if common.json else printing.print_inspection)(found)

    def bench(
        experiment: ExperimentName = "baseline", /, *, flags: Any = None, common: Common = NO_COMMON
    ) -> None:
        """Time the training step, against this device's measured peak."""
        config = request(experiment, common, flags)
        found = time_training(config, "data" in common.settings(flags))
        (printing.print_json if common.json else printing.print_bench)(found)

    everything = flags_for(registry.options.values(), registry)
    app.default(with_flags(train, everything))
    app.command(
        with_flags(
            resume, flags_for([o for o in registry.options.values() if o.resumable], registry)
        )
    )
    app.command(with_flags(inspect, everything))
    app.command(with_flags(bench, everything))
    app.command(_list, name="list")


def _report(run: Run, common: Common) -> int:
    summary = run.summary | {"folder": str(run.folder)}
    (printing.print_json if common.json else printing.print_summary)(summary)
    return 0 if summary["status"] == "finished" else 1


def _list(*, common: Common = NO_COMMON) -> None:
    """Show the experiments, and the variants with their options and origin."""
    registry = common.registry()
    experiments = [{"name": name, "help": _first_line(file)} for name, file in built_in().items()]
    variants: list[dict[str, Any]] = [
        {
            "slot": variant.slot,
            "name": variant.name,
            "origin": str(registry.origin(variant)),
            "help": _first_line(variant.build),
            "options": {flag(option.key): option.default for option in options_for(variant)},
        }
        for variant in registry
    ]
    if common.json:
        printing.print_json(
            {"experiments": experiments, "variants": variants, "failures": registry.failures}
        )
        return
    printing.print_table("Experiments", ("", ""), [list(row.values()) for row in experiments])
    rows = [
        (
            f"{flag(variant['slot'])} {variant['name']}",
            "\n".join(
                f"{k} {'auto' if v is None else show(v)}" for k, v in variant["options"].items()
            ),
            variant["origin"],
            variant["help"],
        )
        for variant in variants
    ]
    printing.print_table("Variants", ("variant", "options", "origin", "what it computes"), rows)


def _first_line(documented: object) -> str:
    return (documented.__doc__ or "").strip().partition("\n")[0]
