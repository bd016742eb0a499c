"""From a plan's recipes to the tables of its answer, each arm with its config."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gptlab import GptlabError
from gptlab.api import configure
from gptlab.config import BUDGETS, Config, Overrides, Registry, diff, flag, key_of, parse_overrides
from gptlab.support import fingerprint, note
from gptlab_experiments.study import factorial
from gptlab_experiments.study.arms import Arm, pairs
from gptlab_experiments.study.plan import Plan, Recipe
from gptlab_experiments.study.recipes import comparable

Configs = dict[Arm, Config]
_MOST_TABLES = 100


def configure_arms(plan: Plan, registry: Registry) -> list[Configs]:
    options, varied = plan.settings, _varied(plan, registry)
    # A variant's option reaches only the arms that select it.
    shared = registry.owners.keys() & {*varied, *itertools.chain(*plan.flags)}
    arms = plan.arms
    if len(arms) == 1 and varied and not options.ablate:  # the first key's values are the arms
        key = next(iter(varied))
        layers = {text: parse_overrides({key: text}, registry) for text in varied.pop(key)}
        arms = [arms[0].changed(f"{flag(key)[2:]}={text}", layers[text]) for text in layers]
    if len(arms) < (1 if options.ablate else 2):
        raise GptlabError(
            "A study needs a control and an arm, as in `run-exp study baseline rope`, "
            "or one arm and --vary or --ablate."
        )

    def configured(recipe: Recipe, at: Overrides) -> Config:
        spare = shared.difference(*recipe.changes)
        overrides = [*plan.flags, *recipe.changes, at]
        config = configure(recipe.experiment, recipe.own, overrides, registry, spare)
        if recipe.is_placebo and config.training.init_from:
            raise GptlabError("placebo needs other initial weights, which --init-from rules out.")
        return config

    def table_at(values: Sequence[str]) -> Configs:
        at = dict(zip(varied, values, strict=True))
        config_of = partial(configured, at=parse_overrides(at, registry))
        table = {Arm(each.name, is_placebo=each.is_placebo): config_of(each) for each in arms}
        if options.ablate:
            table |= _ablated(arms[0], table, config_of)
        if options.factorial:
            table |= _crossed(arms[0], table, config_of)
        vary = {flag(key)[2:]: registry.options[key].parse(text) for key, text in at.items()}
        for arm in table:
            arm.vary, arm.title = vary or None, pairs(vary)
        refuse_twins(table)
        return table

    tables = [*map(table_at, itertools.product(*varied.values()))]
    for stray in shared.difference(*(c.settings for table in tables for c in table.values())):
        raise GptlabError(
            f"{flag(stray)} belongs to {registry.owners[stray].name}, which no arm selects."
        )
    return tables


def _varied(plan: Plan, registry: Registry) -> dict[str, list[str]]:
    """Each key of --vary, with its values as they were typed."""
    taken = {key: "an arm" for arm in plan.arms for layer in arm.changes for key in layer}
    varied, tables = {}, 1
    for text in plan.settings.vary or ():
        key, equals, listed = text.partition("=")
        key, values = key_of(key), [value.strip() for value in listed.strip(", ").split(",")]
        layers = [comparable(parse_overrides({key: value}, registry)) for value in values if equals]
        if len({*map(fingerprint, layers)}) < max(2, len(values)):
            raise GptlabError("--vary takes a key and two or more different values: width=64,128.")
        touched = BUDGETS if key in BUDGETS else layers[0]
        for other in taken.keys() & touched:
            raise GptlabError(f"Both --vary and {taken[other]} set {flag(key)}. Keep one.")
        taken |= dict.fromkeys(touched, "another --vary")
        varied[key], tables = values, tables * len(values)
    if tables > _MOST_TABLES:
        raise GptlabError(f"--vary would make {tables} tables, and {_MOST_TABLES} is the most.")
    if plan.settings.tune_lr and "lr" in taken:
        raise GptlabError("--tune-lr chooses each arm's rate, so no arm or --vary may set lr.")
    return varied


def _ablated(control: Recipe, table: Configs, config_of: Callable[[Recipe], Config]) -> Configs:
    whole, added = next(iter(table.values())), {}
    plain = config_of(Recipe("", "baseline", [{"protocol": whole.training.protocol}], []))
    for name, change in factorial.ablations(plain, whole):
        try:
            config = config_of(control.changed(name, change))
        except GptlabError as error:
            note(f"There is no arm {name}: {error}")
            continue
        if not any(_are_twins(config, other) for other in table.values()):
            added[Arm(name)] = config
    if len(table) + len(added) < 2:
        raise GptlabError(
            f"{control.name} has no change from the baseline for --ablate to take away. Flags "
            "apply to every arm, so give the changes as the control: "
            "`run-exp study norm=rmsnorm,pos=rope --ablate`."
        )
    return added


def _crossed(control: Recipe, table: Configs, config_of: Callable[[Recipe], Config]) -> Configs:
    (_, base), *others = table.items()
    singles, added = {arm.name: config for arm, config in others if not arm.is_placebo}, {}
    for parts, change in factorial.combinations(base, singles).items():
        arm = Arm(" + ".join(parts), parts=parts)
        try:
            added[arm] = config_of(control.changed(arm.name, change))
        except GptlabError as error:
            raise GptlabError(f"--factorial cannot make {arm.name}. {error}") from None
    return added


def refuse_twins(table: Mapping[Arm, Config]) -> None:
    for first, second in itertools.combinations(table, 2):
        if first.name == second.name:
            raise GptlabError(f"Two arms are called {first.name}. Drop or rename one.")
        if _are_twins(table[first], table[second]):
            raise GptlabError(
                f"{first.label} and {second.label} resolve to the same config, so there is "
                "nothing to compare. Flags and --match apply to every arm; `placebo` "
                "measures noise."
            )


def _are_twins(*configs: Config) -> bool:
    return not diff(*(c.settings | {"tokenizer": c.data.tokenizer or "bpe"} for c in configs))
