"""What a study was asked to compare, and the config that this gives each arm."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab import Experiment, GptlabError, option
from gptlab.api.experiment import layers_of
from gptlab.api.request import Request, make_request
from gptlab.config.diff import PRIVATE, differences
from gptlab.config.options import flag, key_of, options_of, show
from gptlab.config.resolve import Layer, parse_layer
from gptlab.config.schema import BUDGETS, OutputConfig
from gptlab.config.variants import Registry
from gptlab.plugins.load import Plugin
from gptlab.support.files import fingerprint
from gptlab_experiments.catalog import find_experiment
from gptlab_experiments.study.statistics import DEFAULT_MARGIN, MOST_SEEDS

PLACEBO = "placebo"
OUTPUT_KEYS = [option.key for option in options_of(OutputConfig)]
ArmSpec = str | Experiment | Mapping[str, Any]


@dataclass(frozen=True)
class StudyOptions:
    seeds: int = option(5, "Runs for each arm.", above=0, at_most=MOST_SEEDS)
    vary: str | None = option(None, "KEY=A,B,C repeats the comparison at each value.")
    tune_lr: bool = option(False, "Search each arm's rate, then confirm on fresh seeds.")
    match: Literal["tokens", "flops", "time"] | None = option(
        None, "Set each arm's steps so that this budget equals the control's."
    )
    margin: float = option(
        DEFAULT_MARGIN, "Nats per token that count as no difference.", at_least=0
    )
    jobs: int | None = option(None, "Runs at once; by default what finishes soonest.", above=0)
    slurm: str | None = option(None, "Send runs to Slurm with these submitit KEY=VALUE settings.")


STUDY_KEYS = [field.name for field in dataclasses.fields(StudyOptions)]


@dataclass(frozen=True)
class ArmDesign:
    """Plain data, so that a plan can store it."""

    name: str
    experiment: str
    own: list[Layer]
    changes: list[Layer]


@dataclass(frozen=True)
class Cell:
    """One arm at one of the varied values."""

    name: str
    request: Request
    vary: dict[str, Any] | None
    is_placebo: bool

    def but(self, **changes: Any) -> "Cell":
        request = dataclasses.replace(self.request, config=self.request.config.but(**changes))
        return dataclasses.replace(self, request=request)

    @property
    def label(self) -> str:
        return labelled(self.name, self.vary)


def labelled(name: str, vary: Mapping[str, Any] | None) -> str:
    return name + "".join(f" at {key}={show(value)}" for key, value in (vary or {}).items())


def is_change(word: str) -> bool:
    return bool(re.match(r"\s*[\w-]+\s*=", word))


def _experiments_among(specs: Sequence[ArmSpec]) -> list[Experiment | None]:
    """None for an arm that changes the control."""
    return [
        spec
        if isinstance(spec, Experiment)
        else find_experiment(spec, [PLACEBO])
        if isinstance(spec, str) and spec != PLACEBO and not is_change(spec)
        else None
        for spec in specs
    ]


def plugins_among(specs: Sequence[ArmSpec]) -> list[Plugin]:
    experiments = filter(None, _experiments_among(specs))
    return [plugin for experiment in experiments for plugin in experiment.plugins]


def parse_pairs(text: str) -> dict[str, str]:
    """`a=1,b=2,3` is {"a": "1", "b": "2,3"}."""
    pairs: dict[str, str] = {}
    for pair in re.split(r",(?=\s*[\w-]+\s*=)", text.strip().rstrip(",")):
        key, equals, value = pair.partition("=")
        if not equals or key_of(key) in pairs:
            raise GptlabError(f"{text!r} must be KEY=VALUE pairs, with commas and each key once.")
        pairs[key_of(key)] = value.strip()
    return pairs


def design_arms(specs: Sequence[ArmSpec], registry: Registry) -> list[ArmDesign]:
    arms: list[ArmDesign] = []
    for spec, experiment in zip(specs, _experiments_among(specs), strict=True):
        if experiment:
            own: list[Layer] = [parse_layer(layer, registry) for layer in layers_of(experiment)]
            arms.append(ArmDesign(experiment.name, experiment.name, own, []))
            continue
        if spec == PLACEBO and not arms:
            raise GptlabError("placebo is a copy of the control, so it cannot come first.")
        assert not isinstance(spec, Experiment)
        given = (
            {"init_salt": 1}
            if spec == PLACEBO
            else parse_pairs(spec)
            if isinstance(spec, str)
            else spec
        )
        name = (
            spec if isinstance(spec, str) else ",".join(f"{k}={show(v)}" for k, v in spec.items())
        )
        control = arms[0] if arms else ArmDesign("", "baseline", [], [])
        changes = [*control.changes, _comparable(parse_layer(given, registry))]
        arms.append(ArmDesign(name, control.experiment, control.own, changes))
    names = [arm.name for arm in arms]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GptlabError(f"Two arms are called {repeated[0]}. Drop or rename one.")
    return arms


def _comparable(layer: Layer) -> Layer:
    for key in layer.keys() & {"seed", *OUTPUT_KEYS}:
        raise GptlabError(f"A study gives all its arms the same {flag(key)}. Pass it as a flag.")
    return layer


def make_cells(
    arms: Sequence[ArmDesign], flags: Sequence[Layer], options: StudyOptions, registry: Registry
) -> list[list[Cell]]:
    """One list for each table of the answer, with its control first."""
    if len(arms) < 2 and not (arms and options.vary):
        raise GptlabError(
            "A study needs a control and an arm, as in `run-exp study baseline rope`, "
            "or one arm and --vary."
        )
    key, values = _varied(options, arms, registry)
    reached: set[str] = set()

    def cell(arm: ArmDesign, value: str | None) -> Cell:
        varied = {} if value is None else _comparable(parse_layer({key: value}, registry))
        stack = [*arm.own, *flags, *arm.changes, varied]
        selected = registry.selected({k: v for layer in stack for k, v in layer.items()})
        # A variant's option reaches only the arms that select it.
        idle = {key for key, owner in registry.owners.items() if owner not in selected}
        *shared, varied = (
            {k: v for k, v in layer.items() if k not in idle} for layer in [*flags, varied]
        )
        reached.update(*shared, varied)
        request = make_request(arm.experiment, arm.own, [*shared, *arm.changes, varied], registry)
        if arm.name == PLACEBO and request.config.training.init_from:
            raise GptlabError("placebo needs other initial weights, which --init-from rules out.")
        name, vary = arm.name, None
        if value is not None and len(arms) == 1:
            name = f"{flag(key)[2:]}={value}"
        elif value is not None:
            vary = {flag(key)[2:]: registry.options[key].parse(value)}
        return Cell(name, request, vary, arm.name == PLACEBO)

    groups = [[cell(arm, value) for arm in arms] for value in values]
    for stray in (
        {key for layer in flags for key in layer} | {key}
    ) & registry.owners.keys() - reached:
        raise GptlabError(
            f"{flag(stray)} belongs to {registry.owners[stray].name}, which no arm selects."
        )
    groups = [[group[0] for group in groups]] if len(arms) == 1 else groups
    for group in groups:
        refuse_twins(group)
    return groups


def _varied(
    options: StudyOptions, arms: Sequence[ArmDesign], registry: Registry
) -> tuple[str, Sequence[str | None]]:
    key, equals, listed = (options.vary or "").partition("=")
    key, values = key_of(key), [value.strip() for value in listed.strip(", ").split(",")]
    set_by_arms = {key for arm in arms for layer in arm.changes for key in layer}
    if options.tune_lr and "lr" in {key, *set_by_arms}:
        raise GptlabError("--tune-lr chooses each arm's rate, so no arm or --vary may set lr.")
    if options.vary is None:
        return "", [None]
    parsed = {fingerprint(parse_layer({key: value}, registry)) for value in values if equals}
    if len(parsed) < max(2, len(values)):
        raise GptlabError("--vary takes a key and two or more different values: width=64,128.")
    touched = BUDGETS if key in BUDGETS else parse_layer({key: values[0]}, registry)
    if set_by_arms.intersection(touched):
        raise GptlabError(f"Both --vary and an arm set {flag(key)}. Keep one.")
    return key, values


def refuse_twins(group: Sequence[Cell]) -> None:
    for index, cell in enumerate(group):
        for earlier in group[:index]:
            ours, theirs = _essence(cell), _essence(earlier)
            if not differences(ours, theirs) and not differences(theirs, ours):
                raise GptlabError(
                    f"{earlier.label} and {cell.label} resolve to the same config, so there is "
                    "nothing to compare. Flags and --match apply to every arm; `placebo` "
                    "measures noise."
                )


def _essence(cell: Cell) -> dict[str, Any]:
    settings = cell.request.config.settings()
    implied = {"tokenizer": "bpe", "stride": settings["context"]}
    return settings | {key: settings[key] or value for key, value in implied.items()}


def public_name(name: str) -> str:
    """An arm's name for W&B, where a path or a field of the user's is only a fingerprint."""
    private = "|".join(key.replace("_", "[-_]") for key in PRIVATE)
    pattern = rf"(?<![\w-])({private})\s*=(.*?)(?=,\s*[\w-]+\s*=| at [\w-]+=|$)"
    return re.sub(pattern, lambda match: f"{match[1]}={fingerprint(match[2])[:6]}", name)
