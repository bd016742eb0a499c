"""The command that scores a model or a study, on text or on downstream tasks: eval."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from gptlab import GptlabError, Run, TrainedModel, option
from gptlab.config import (
    DeviceConfig,
    Option,
    OutputConfig,
    ReadingConfig,
    Registry,
    flag,
    keys_of,
    parse_into,
)
from gptlab.storage import RunSource, open_source
from gptlab.support import note
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.cli.comparing import plot_path
from gptlab_experiments.cli.models import LoadOptions, load_named, model_options, pop_settings
from gptlab_experiments.downstream.harness import Tasks
from gptlab_experiments.downstream.verdicts import judge_on_tasks
from gptlab_experiments.downstream.wandb import log_folder, log_scores
from gptlab_experiments.study.plan import is_study
from gptlab_experiments.study.report.wandb import publish_on_tasks
from gptlab_experiments.study.rescoring import rescore

T = TypeVar("T")
_WANDB_KEYS = "wandb", "wandb_project", "wandb_text"


@dataclass(frozen=True)
class _TextOptions:
    on: Literal["val", "test"] | None = option(
        None,
        "Score this split of the run's text; val by default. --data alone scores all of that text.",
    )
    context: int | None = option(None, "The sequence length; the run's own by default.")
    stride: int | None = option(
        None, "Start a sequence every N tokens, and score only its new ones.", above=0
    )
    by_position: bool = option(False, "Also give the loss at each position, as for a study.")


@dataclass(frozen=True)
class _TaskOptions:
    tasks: str | None = option(
        None, "Score lm-evaluation-harness's tasks or a task's YAML file, separated by commas."
    )
    limit: int | None = option(None, "Score only the first N items of each task.", above=0)


@dataclass(frozen=True)
class _StudyOptions:
    control: str | None = option(None, "For a study: another arm to compare with.")
    metric: str | None = option(
        None,
        "For a study on --tasks: judge by this metric, such as acc; log_likelihood by default.",
    )
    out: str | None = option(
        None, "For a study: the plot's file, or a folder for it; the study's by default."
    )


def _options(registry: Registry) -> list[Option]:
    """Return the flags of `eval`. Those of W&B are for --tasks."""
    own = model_options(_TextOptions, ReadingConfig, _TaskOptions, _StudyOptions)(registry)
    return [*own, *(registry.options[key] for key in _WANDB_KEYS)]


@command(
    Argument("RUN", "A run, a study, a Hugging Face folder or hf:OWNER/NAME."),
    options=_options,
    first=("data", "on", "tasks"),
)
def evaluate(call: Call) -> None:
    """Score a model, or all of a study's, on a split, on other text or on downstream tasks."""
    # The --config file's data is the training text, and scoring on it would flatter the model.
    settings = call.settings(only_typed=[*keys_of(ReadingConfig), "out", "stride"])
    output = parse_into(OutputConfig, {k: settings.pop(k) for k in _WANDB_KEYS if k in settings})
    folder = Path(call.arguments[0]).expanduser()
    if not is_study(folder):
        _refuse(settings, keys_of(_StudyOptions), f"applies to a study, and {folder} is not one")
    if settings.get("tasks") is None:
        _refuse(settings, ["limit", "metric"], "applies to --tasks")
        (_study_on_text if is_study(folder) else _model_on_text)(call, settings)
        return
    for_text = {*keys_of(_TextOptions), *keys_of(ReadingConfig), "out"} - {"context"}
    _refuse(settings, sorted(for_text), "applies to text, so score that without --tasks")
    (_study_on_tasks if is_study(folder) else _model_on_tasks)(call, settings, output)


def _refuse(settings: dict[str, Any], keys: list[str], why: str) -> None:
    """Raise if `settings` have one of `keys`."""
    if given := [key for key in keys if key in settings]:
        raise GptlabError(f"{flag(given[0])} {why}.")


def _parse(settings: dict[str, Any], group: type[T]) -> T:
    """Take the settings of the dataclass `group` out of `settings`, and return them as one."""
    return parse_into(group, pop_settings(settings, group))


def _load_run(run: Run, call: Call, settings: dict[str, Any]) -> TrainedModel:
    """Load the weights of one of a study's runs, as `settings` say."""
    keys = settings.keys() & {*keys_of(LoadOptions), *keys_of(DeviceConfig)}
    return Run(run.folder, _registry=call.registry).load(**{key: settings[key] for key in keys})


def _model_on_text(call: Call, settings: dict[str, Any]) -> None:
    """Score one model on a split or on other text, and print its loss."""
    scoring, model = _parse(settings, _TextOptions), load_named(call, settings)
    call.show(model.evaluate(**vars(scoring), **settings), printing.print_score)


def _study_on_text(call: Call, settings: dict[str, Any]) -> None:
    """Score every run of a study on a split or on other text, and print the new verdicts."""
    folder = Path(call.arguments[0]).expanduser()
    options, scoring = _parse(settings, _StudyOptions), _parse(settings, _TextOptions)
    reading = pop_settings(settings, ReadingConfig)

    def score(run: Run) -> dict[str, Any]:
        """Load a run's weights and evaluate them."""
        own = scoring if run.settings["task"] else dataclasses.replace(scoring, by_position=True)
        return _load_run(run, call, settings).evaluate(**vars(own), **reading)

    split = scoring.on or (None if reading.get("data") else "val")
    plot = plot_path(options.out or folder, "positions.png")
    results = rescore(folder, score, split, options.control, plot, call.registry)
    call.show(results, printing.print_eval_results)
    if results.plot:
        note(f"Loss by position: {plot}")


def _request(call: Call, settings: dict[str, Any]) -> dict[str, Any]:
    """Take out of `settings` what says how --tasks are scored, and return it with the model."""
    own = vars(_parse(settings, _TaskOptions)) | {"context": _parse(settings, _TextOptions).context}
    return own | {"model": call.arguments[0], "weights": settings.get("weights")}


def _model_on_tasks(call: Call, settings: dict[str, Any], output: OutputConfig) -> None:
    """Score one model on downstream tasks, and print and log its scores."""
    request, model = _request(call, settings), load_named(call, settings)
    tasks = Tasks(request["tasks"], request["limit"])
    results = tasks.score(model, request["context"])
    shown = {"tasks": {name: result.to_json() for name, result in results.items()}}
    call.show(shown, lambda _: printing.print_tasks({name: results[name] for name in tasks.names}))
    is_run = isinstance(open_source(call.arguments[0], call.registry), RunSource)
    log_scores(results, Run(call.arguments[0]) if is_run else None, request, output)


def _study_on_tasks(call: Call, settings: dict[str, Any], output: OutputConfig) -> None:
    """Score every run of a study on downstream tasks, and print and log the verdicts."""
    folder = Path(call.arguments[0]).expanduser()
    options, request = _parse(settings, _StudyOptions), _request(call, settings)
    tasks = Tasks(request["tasks"], request["limit"])
    results, groups = judge_on_tasks(
        folder,
        tasks,
        lambda run: tasks.score(_load_run(run, call, settings), request["context"]),
        options.metric,
        options.control,
        call.registry,
    )
    call.show(results, printing.print_results)
    publish_on_tasks(results, groups, folder, log_folder(folder, request | vars(options)), output)
