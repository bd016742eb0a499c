"""A study's arms: from the words that name them to their configs."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptlab import Experiment, GptlabError, Run
from gptlab.api import configure
from gptlab.config import (
    BUDGETS,
    CORE_OPTIONS,
    Config,
    Layer,
    OutputConfig,
    Registry,
    diff,
    flag,
    key_of,
    keys_of,
    layers_of,
    parse_layer,
    show,
)
from gptlab.plugins import Plugin
from gptlab.support import fingerprint
from gptlab_experiments.catalog import find_experiment, is_file
from gptlab_experiments.study.plan import Plan, Recipe

PLACEBO = "placebo"
ArmSpec = str | Experiment | Mapping[str, Any]


@dataclass(eq=False)
class Arm:
    """Runs that differ only in their seed. A table is a list of arms, with its control first."""

    name: str
    vary: dict[str, Any] | None = None
    """The one setting, and its value here, that tells this arm's table from the others."""
    title: str = ""
    """Of its table."""
    untuned_rate: float | None = None
    """If it is tuned, the rate that it would otherwise have shared with its control."""
    other_rates: list[float] = field(default_factory=list)
    """Those that its search could not rule out."""
    caveats: list[str] = field(default_factory=list)
    runs: dict[int, Run] = field(default_factory=dict)
    """By seed, those that finished or diverged. If it is tuned, those at its best rate."""
    by_rate: dict[float, dict[int, Run]] = field(default_factory=dict)
    """A study's runs, at every rate."""
    failed: list[int] = field(default_factory=list)
    """Seeds whose run ended in an error, which unlike divergence says nothing of the arm."""

    @property
    def label(self) -> str:
        return labelled(self.name, self.vary)

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def diverged(self) -> list[int]:
        return [seed for seed, run in self.runs.items() if run.has_diverged]

    def add(self, seed: int, runs: Sequence[Run | None]) -> None:
        """One for each of its rates."""
        if not all(runs):
            self.failed += [seed] if seed not in self.failed else []
            return
        for run in filter(None, runs):
            self.by_rate.setdefault(run.settings["lr"], {})[seed] = run
        self.runs = self.at_each_rate()[0].runs

    def at_each_rate(self) -> list["Arm"]:
        """The best first, and those at which a run diverged last."""
        if not self.by_rate:  # as when it is made of loose runs
            return [self]
        arms = [dataclasses.replace(self, runs=runs, by_rate={}) for runs in self.by_rate.values()]
        return sorted(arms, key=lambda arm: (bool(arm.diverged), arm.mean("val_loss") or 0))

    def only(self, seeds: Collection[int]) -> "Arm":
        def kept(runs: dict[int, Run]) -> dict[int, Run]:
            return {seed: run for seed, run in runs.items() if seed in seeds}

        by_rate = {rate: kept(runs) for rate, runs in self.by_rate.items()}
        arm = dataclasses.replace(self, runs=kept(self.runs), by_rate=by_rate)
        return dataclasses.replace(arm, runs=arm.at_each_rate()[0].runs)

    def mean(self, key: str) -> float | None:
        """Of a key of the summary, over the runs that did not diverge."""
        values = [getattr(run.outcome, key) for run in self.runs.values() if not run.has_diverged]
        return statistics.fmean(values) if values and None not in values else None


def labelled(name: str, vary: Layer | None) -> str:
    return name + "".join(f" at {key}={show(value)}" for key, value in (vary or {}).items())


def is_change(word: str) -> bool:
    return bool(re.match(r"\s*[\w-]+\s*=", word))


def _experiment(spec: ArmSpec) -> Experiment | None:
    """None for an arm that changes the control."""
    if isinstance(spec, str) and spec != PLACEBO and not is_change(spec):
        return find_experiment(spec, [PLACEBO])
    return spec if isinstance(spec, Experiment) else None


def plugins_among(specs: Sequence[ArmSpec]) -> list[Plugin]:
    experiments = filter(None, map(_experiment, specs))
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


def recipes(specs: Sequence[ArmSpec], registry: Registry) -> list[Recipe]:
    arms: list[Recipe] = []
    for spec in specs:
        if experiment := _experiment(spec):
            own: list[Layer] = [parse_layer(layer, registry) for layer in layers_of(experiment)]
            file = str(experiment.plugins[0]) if isinstance(spec, str) and is_file(spec) else None
            arms.append(Recipe(experiment.name, experiment.name, own, [], file))
            continue
        if spec == PLACEBO and not arms:
            raise GptlabError("placebo is a copy of the control, so it cannot come first.")
        if isinstance(spec, Mapping):
            name, given = ",".join(f"{key}={show(value)}" for key, value in spec.items()), spec
        else:
            name, given = str(spec), parse_pairs("init_salt=1" if spec == PLACEBO else str(spec))
        control = arms[0] if arms else Recipe("", "baseline", [], [])
        changes = [*control.changes, _comparable(parse_layer(given, registry))]
        arms.append(Recipe(name, control.experiment, control.own, changes))
    names = [arm.name for arm in arms]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GptlabError(f"Two arms are called {repeated[0]}. Drop or rename one.")
    return arms


def _comparable(layer: Layer) -> Layer:
    for key in layer.keys() & {"seed", *keys_of(OutputConfig)}:
        raise GptlabError(f"A study gives all its arms the same {flag(key)}. Pass it as a flag.")
    return layer


def configure_arms(plan: Plan, registry: Registry) -> list[dict[Arm, Config]]:
    """The tables of the answer, each arm with its config."""
    if len(plan.arms) < 2 and not (plan.arms and plan.settings.vary):
        raise GptlabError(
            "A study needs a control and an arm, as in `run-exp study baseline rope`, "
            "or one arm and --vary."
        )
    key, values = _varied(plan, registry)
    # A variant's option reaches only the arms that select it.
    shared = registry.owners.keys() & {key, *itertools.chain(*plan.flags)}

    def configured(recipe: Recipe, value: str | None) -> tuple[Arm, Config]:
        varied = {} if value is None else _comparable(parse_layer({key: value}, registry))
        spare = shared.difference(*recipe.changes)
        overrides = [*plan.flags, *recipe.changes, varied]
        config = configure(recipe.experiment, recipe.own, overrides, registry, spare)
        if recipe.name == PLACEBO and config.training.init_from:
            raise GptlabError("placebo needs other initial weights, which --init-from rules out.")
        if value is None:
            return Arm(recipe.name), config
        if len(plan.arms) == 1:
            return Arm(f"{flag(key)[2:]}={value}"), config
        vary = {flag(key)[2:]: registry.options[key].parse(value)}
        return Arm(recipe.name, vary, labelled("", vary).removeprefix(" at ")), config

    tables = [dict(configured(recipe, value) for recipe in plan.arms) for value in values]
    for stray in shared.difference(*(c.settings for table in tables for c in table.values())):
        raise GptlabError(
            f"{flag(stray)} belongs to {registry.owners[stray].name}, which no arm selects."
        )
    if len(plan.arms) == 1:
        tables = [{arm: config for table in tables for arm, config in table.items()}]
    for table in tables:
        refuse_twins(table)
    return tables


def _varied(plan: Plan, registry: Registry) -> tuple[str, Sequence[str | None]]:
    options = plan.settings
    key, equals, listed = (options.vary or "").partition("=")
    key, values = key_of(key), [value.strip() for value in listed.strip(", ").split(",")]
    set_by_arms = {key for arm in plan.arms for layer in arm.changes for key in layer}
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


def refuse_twins(table: Mapping[Arm, Config]) -> None:
    def essence(arm: Arm) -> Layer:
        return table[arm].settings | {"tokenizer": table[arm].data.tokenizer or "bpe"}

    for first, second in itertools.combinations(table, 2):
        if not diff(essence(first), essence(second)):
            raise GptlabError(
                f"{first.label} and {second.label} resolve to the same config, so there is "
                "nothing to compare. Flags and --match apply to every arm; `placebo` "
                "measures noise."
            )


def public_name(name: str) -> str:
    """An arm's name for W&B, where a path or a field of the user's is only a fingerprint."""
    private = "|".join(key.replace("_", "[-_]") for key, o in CORE_OPTIONS.items() if o.private)
    pattern = rf"(?<![\w-])({private})\s*=(.*?)(?=,\s*[\w-]+\s*=| at [\w-]+=|$)"
    return re.sub(pattern, lambda match: f"{match[1]}={fingerprint(match[2])[:6]}", name)
