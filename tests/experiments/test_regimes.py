"""A protocol's regimes: the seeds take them in turn, and every part of a study allows for that."""

import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import gptlab
from gptlab_experiments import load_study
from gptlab_experiments.study.verdict.statistics import judge
from helpers.protocols import REGIMES, write_protocol

SHAPE = "layers", "width", "heads", "context", "batch_size", "lr", "min_lr", "init_std"
FAILS = """
import gptlab

def listen(event):
    if isinstance(event, gptlab.events.Started) and event.folder.name.startswith("baseline-s0"):
        raise gptlab.GptlabError("out of luck")

@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""
FROZEN = """
import torch, gptlab

class Mixed(gptlab.Modifier):
    def __init__(self, spec):
        super().__init__(spec)
        self.mix = torch.nn.Linear(spec.width, spec.width).requires_grad_(False)

    def on_input(self, x, context):
        return self.mix(x)

@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "mixed", Mixed)]
"""


@pytest.fixture
def study(cli, corpus, trained, unchecked):
    write_protocol()
    flags = {"protocol": "lab.py", "data": corpus, "out": "s", "json": True}
    return lambda *words, **more: cli("study", *words, **flags | more)


def runs_of(results, arm):
    return [gptlab.Run(folder) for folder in results["tables"][0]["arms"][arm]["runs"]]


def test_each_regime_multiplies_each_arms_own_settings(study):
    results = study("baseline", "lr=0.02,layers=2", seeds=1).ok().json
    shapes = [
        [
            (*(run.settings[key] for key in SHAPE), run.summary["steps"])
            for run in runs_of(results, arm)
        ]
        for arm in (0, 1)
    ]
    assert shapes == [
        [
            (1, 16, 2, 8, 4, 0.01, 0.001, 0.02, 3),
            (1, 16, 2, 16, 2, 0.005, 0.0005, 0.02, 6),
            (2, 24, 3, 8, 4, 0.03, 0.003, 0.04, 3),
        ],
        [
            (2, 16, 2, 8, 4, 0.02, 0.001, 0.02, 3),
            (2, 16, 2, 16, 2, 0.01, 0.0005, 0.02, 6),
            (4, 24, 3, 8, 4, 0.06, 0.003, 0.04, 3),
        ],
    ]
    assert [run.record.study_regime for run in runs_of(results, 1)] == [*REGIMES]
    assert [arm["lr"] for arm in results["tables"][0]["arms"]] == [0.01, 0.02]


def test_a_row_is_a_paired_t_interval_over_all_the_regimes_runs(study, cli):
    results = study("baseline", "rope").ok().json
    control, arm = ([run.summary["val_loss"] for run in runs_of(results, i)] for i in (0, 1))
    (row,), deltas = results["comparisons"], np.subtract(arm, control)
    assert (row["seeds"], results["sequential"]) == (6, False)
    assert row["ci"] == pytest.approx(scipy.stats.ttest_rel(arm, control).confidence_interval())
    assert row["regimes"] == pytest.approx({n: deltas[i::3].mean() for i, n in enumerate(REGIMES)})
    assert row["differences"].keys() == {"pos", "rope_theta"}
    assert "in these runs" in row["sentence"]
    assert cli("compare", "s", json=True).ok().json["comparisons"] == [row]
    assert "By regime: plain" in cli("compare", "s").ok().out
    assert load_study("s")["comparisons"][0]["regimes"] == row["regimes"]


def test_a_run_is_reused_whichever_seed_a_study_starts_from(study, trained):
    study("baseline", "rope", seeds=1).ok()
    (row,) = study("baseline", "rope", seeds=1, seed=1).ok().json["comparisons"]
    assert trained[6:] == ["baseline, seed 3", "rope, seed 3"]
    assert row["differences"].keys() == {"pos", "rope_theta"}


@pytest.mark.long
def test_auto_stops_only_when_every_regime_has_had_as_many_seeds(study):
    outcome = study("baseline", "placebo", max_seeds=10, margin=0).ok()
    assert re.findall(r"placebo at (\d+) seeds", outcome.err) == ["6", "9"]
    assert outcome.json["comparisons"][0]["seeds"] == 9


@pytest.mark.long
def test_every_fold_meets_every_regime(study):
    results = study("baseline", "rope", folds=2).ok().json
    pairs = {(run.settings["fold"], run.record.study_regime) for run in runs_of(results, 0)}
    assert pairs == {(fold, regime) for fold in ("1/2", "2/2") for regime in REGIMES}
    assert results["comparisons"][0]["seeds"] == 6


@pytest.mark.long
def test_tuning_chooses_one_learning_rate_that_each_regime_multiplies(study):
    results = study("baseline", "rope", seeds=1, tune_lr=True).ok().json
    for index, arm in enumerate(results["tables"][0]["arms"]):
        lrs = [run.settings["lr"] for run in runs_of(results, index)]
        assert lrs == pytest.approx([arm["lr"], arm["lr"] / 2, 3 * arm["lr"]])
    assert results["comparisons"][0]["seeds"] == 3
    assert "at the untuned learning rate 0.01" in results["comparisons"][0]["sentence"]


@pytest.mark.long
def test_ladders_multipliers_and_eval_take_regimes(study, cli):
    results = study("baseline", "steps=6", seeds=1, ladder="16,32", multiplier=True).ok().json
    widths = [gptlab.Run(run).settings["width"] for run in results["tables"][1]["arms"][0]["runs"]]
    assert (widths, results["trends"][0]["seeds"]) == ([32, 32, 48], 3)
    assert results["comparisons"][0]["multiplier"]["tokens"]["value"] == pytest.approx(2)
    scored = cli("eval", "s", plugin="lab.py", json=True).ok().json
    assert [len(each["loss"]) for each in scored["positions"]] == [8] * 4
    assert [row["seeds"] for row in scored["comparisons"]] == [3, 3]


@pytest.mark.long
def test_frozen_weights_take_each_regimes_and_each_widths_shape(study, cli, corpus, trained):
    Path("mixed.py").write_text(FROZEN, encoding="utf-8")
    flags = {"plugin": "mixed.py", "ladder": "16,32"}
    assert study("baseline", "ffn=mixed", seeds=1, **flags).ok().json["failed_runs"] == 0
    more = study("baseline", "ffn=mixed", seeds=2, **flags).ok()
    assert "Trained 12 runs and reused 12" in more.err
    assert "Changed since" not in more.err
    tried = cli("try", "mixed.py", protocol="lab.py", data=corpus, json=True).ok().json
    assert tried["ideas"][0]["decision"] != "invalid"


def test_a_study_is_not_resumed_under_edited_regimes(study, cli):
    study("baseline", "rope", seeds=1).ok()
    write_protocol(REGIMES | {"long": {"tokens": 3}})
    cli("resume", "s", plugin="lab.py").refused("protocol lab has changed")


@pytest.mark.parametrize(
    ("regimes", "message"),
    [
        ([{}, {"lr": 2}], "must be a dict"),
        ({"only": {}}, "2 to 100"),
        ({"a": {}, "b": 2}, "must be a dict"),
        ({"a": {}, "b": {"token": 2}}, "Did you mean tokens?"),
        ({"a": {}, "b": {"lr": 0}}, "lr"),
        ({"a": {}, "b": {"context": 1000}}, "cannot run in its protocol's regime b"),
    ],
)
def test_a_mistake_in_the_regimes_is_refused_before_training(study, trained, regimes, message):
    write_protocol(regimes)
    study("baseline", "rope").refused(message)
    assert not trained


@pytest.mark.parametrize(
    ("effects", "spreads"),
    [
        ([0, 0, 0, 0], [1, 1, 1, 1]),
        ([0, 0, 0, 0], [1, 1, 2, 5]),
        ([-2, -1, 1, 2], [1, 1, 1, 1]),
        ([-1, -1, -1, 3], [1, 1, 1, 3]),
    ],
)
@pytest.mark.long
def test_the_interval_holds_the_regimes_mean_though_they_differ(effects, spreads):
    deltas = np.random.default_rng(0).normal(effects, spreads, (10_000, 4))
    intervals = [judge(each, 0, num_intervals=1).ci for each in deltas]
    missed = statistics.fmean(not low <= 0 <= high for low, high in intervals)
    print(f"{missed:.2%} miss with the effects {effects} and the spreads {spreads}")
    assert missed <= 0.057


@pytest.mark.long
def test_a_lost_run_leaves_the_other_regimes_comparable(study, cli):
    Path("fails.py").write_text(FAILS, encoding="utf-8")
    results = study(
        "baseline", "steps=6", "placebo", seeds=1, multiplier=True, plugin="fails.py"
    ).json
    longer, placebo = results["comparisons"]
    assert (placebo["seeds"], [*placebo["regimes"]]) == (2, ["long", "deep"])
    assert placebo["caveats"] == ["baseline failed at seed 0"]
    assert longer["multiplier"]["tokens"]["value"] == pytest.approx(2)
    scored = cli("eval", "s", "--plugin=fails.py", plugin="lab.py", json=True).ok().json
    assert [row["seeds"] for row in scored["comparisons"]] == [2, 2]


def test_protocols_with_other_regimes_cannot_share_a_study(study):
    study("baseline", "rope", vary="protocol=lab,quick").refused("different regimes")
