"""--tune, and studies of ideas about training and data."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import gptlab
from gptlab_experiments import load_study, run_study
from gptlab_experiments.study.report.formats import format_csv
from helpers import IDEAS, prose
from helpers.protocols import write_protocol

RAMP = next(file for file in IDEAS if file.stem == "batch_ramp")


@pytest.fixture
def small(tiny, trained):
    return tiny | {"out": "study"}


def losses_by(key, arm):
    by_value = {}
    for run in map(gptlab.Run, arm["runs"] + arm["runs_at_other_rates"]):
        by_value.setdefault(run.settings.get(key), {})[run.settings["seed"]] = run.summary[
            "val_loss"
        ]
    return {value: np.array([runs[s] for s in sorted(runs)]) for value, runs in by_value.items()}


@pytest.mark.long
@pytest.mark.draws
def test_the_best_value_is_judged_with_an_interval_that_allows_for_the_choice(small, cli, trained):
    words = "study", "baseline", "optimizer=ema", "--tune=ema-decay=0.9,0.5,0.1"
    answer = cli(*words, **small, seeds=4, json=True).ok().json
    (row,), (control, arm) = answer["comparisons"], answer["tables"][0]["arms"]
    assert len(trained) == 4 + 3 * 4
    deltas = {k: v - losses_by("", control)[None] for k, v in losses_by("ema_decay", arm).items()}

    def limit(each, sign, candidates):
        t = scipy.stats.t.ppf(1 - 0.025 / candidates, 3)
        return each.mean() + sign * t * each.std(ddof=1) / math.sqrt(4)

    low = min(limit(each, -1, 1) for each in deltas.values())
    high = min(limit(each, +1, 3) for each in deltas.values())
    assert row["ci"] == pytest.approx([low, high])
    assert row["deltas"] == pytest.approx(deltas[0.1])
    assert row["tuned_values"] == arm["tuned_values"] == {"ema-decay": 0.1}
    assert [each["tuned_values"]["ema-decay"] for each in arm["candidates"]] == [0.1, 0.5, 0.9]
    assert "ema-decay=0.1, the best of 3" in row["sentence"]
    assert any("at an end of the values" in caveat for caveat in row["caveats"])
    assert Path("study/values.png").stat().st_size > 5000

    for again in (cli("resume", "study", json=True), cli("compare", "study", json=True)):
        assert again.ok().json["comparisons"] == answer["comparisons"]
    assert cli("eval", "study", json=True).ok().json["comparisons"][0]["ci"] == pytest.approx(
        row["ci"], abs=1e-5
    )
    assert len(trained) == 16
    assert "ema-decay=0.1; ema-decay=0.5; ema-decay=0.9" in cli("report", "study").ok().out
    assert load_study("study")["comparisons"][0]["arm"] == "optimizer=ema"


@pytest.mark.long
def test_a_resume_on_changed_text_is_refused_and_the_csv_keeps_its_columns(small, cli):
    Path("a.txt").write_text(prose(900), encoding="utf-8")
    flags = "--tune=dropout=0,0.1", "--vary=weight-decay=0,0.1"
    cli("study", "baseline", "rope", *flags, **small | {"data": "a.txt"}, seeds=2).ok()
    table = csv.DictReader(io.StringIO(cli("report", "study", format="csv").ok().out))
    assert {row["ci_low_tuned_values"] for row in table} <= {"", "dropout=0", "dropout=0.1"}
    Path("a.txt").write_text(prose(900, seed=1), encoding="utf-8")
    cli("resume", "study").refused("The text has changed")


def test_a_csv_has_a_column_for_a_key_that_only_some_rows_have():
    assert (
        format_csv([{"a": 1, "c": 2}, {"a": 3, "b": 4, "c": 5}]) == '"a","c","b"\n1,2,""\n3,5,4\n'
    )


@pytest.mark.long
def test_a_setting_of_every_arm_is_tuned_for_each_and_with_the_learning_rate(small):
    answer = run_study("baseline", "rope", **small, seeds=2, tune="dropout=0,0.5", tune_lr=True)
    (row,) = answer["comparisons"]
    best = row["control_tuned_values"], row["tuned_values"]
    for arm, values in zip(answer["tables"][0]["arms"], best, strict=True):
        assert values == min(arm["candidates"], key=lambda each: each["score"])["tuned_values"]
        lrs = {each["lr"] for each in arm["candidates"]}
        assert len(arm["candidates"]) == 2 * len(lrs) >= 4
    assert row["interval"]["high"]["num_lrs"] == len(arm["candidates"])


@pytest.mark.long
def test_each_value_gets_its_own_cost_and_steps_in_every_regime(small, corpus):
    write_protocol(steps=20)
    given = {
        "data": corpus,
        "protocol": "lab",
        "plugins": ["lab.py"],
        "out": "study",
        "device": "cpu",
        "seeds": 1,
    }
    tune = ["lora-rank=1,16", "lr=0.01,0.02"]
    answer = run_study("baseline", "linear=lora", **given, tune=tune, match="flops")
    control, arm = answer["tables"][0]["arms"]
    assert "lr=0.01,0.02" in answer["protocol_changes"]
    assert (len(control["candidates"]), len(arm["candidates"])) == (2, 4)
    assert not any("untuned" in caveat for caveat in answer["comparisons"][0]["caveats"])
    runs = [*map(gptlab.Run, arm["runs"] + arm["runs_at_other_rates"] + control["runs"])]
    first = [run for run in runs if run.record.study_regime == "plain"]
    assert len({run.summary["steps"] for run in first}) == 3
    flops = [run.metrics[-1]["flops"] for run in first]
    assert max(flops) / min(flops) < 1.08


def test_a_value_that_leaks_refuses_the_study(small, cli):
    Path("peeks.py").write_text(
        """
from dataclasses import dataclass
import gptlab
@dataclass(frozen=True)
class Options:
    shift: int = 0
class Peeks(gptlab.FeedForward):
    def __init__(self, spec, options):
        super().__init__(spec)
        self.shift = options.shift
    def forward(self, x):
        return 2 * super().forward(x.roll(-self.shift, 1))
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "peeks", Peeks, Options)]
""",
        encoding="utf-8",
    )
    words = "study", "baseline", "ffn=peeks", "--plugin=peeks.py", "--tune=peeks-shift=0,1"
    cli(*words, **small).refused("peeks fails the leak check")
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rope --tune dropout=0.1", "two or more different values"),
        ("rope --tune dropout", "two or more different values"),
        ("rope --tune dropout=0.1,.1", "two or more different values"),
        ("rope --tune dropout=0,2", "below 1"),
        ("rope --tune dropuot=0,0.1", "Did you mean --dropout"),
        ("rope --tune ema-decay=0.9,0.99", "which no arm selects"),
        ("rope --tune width=32,64", "Use --vary"),
        ("rope --tune size=tiny,mini", "Use --vary"),
        ("rope --tune seed=1,2", "Use --vary"),
        ("rope --tune ffn=moe,swiglu", "Use --vary"),
        ("dropout=0.2 --tune dropout=0,0.1", "no arm or --vary may set it"),
        ("rope --tune lr=0.1,0.2 --tune-lr", "tuned twice"),
        ("rope --tune batch-size=2,8", "largest batch would win"),
        (f"sampler=batch-ramp --match time --plugin {RAMP}", "changes the batch's shape"),
        ("moe --tune moe-top-k=2,9", "cannot have moe-top-k=9"),
        ("rope --tune init-std=0.1,0.2 --protocol lab.py", "regime deep scales --init-std"),
    ],
)
def test_what_cannot_be_tuned_is_refused(words, message, small, cli):
    write_protocol()
    cli("study", "baseline", *words.split(), **small).refused(message)


@pytest.mark.long
def test_routing_over_the_sequence_in_training_gets_a_verdict_with_a_caveat(small, tiny, cli):
    caveat = "depths sees later tokens or other sequences in training"
    answer = run_study("baseline", "ffn=depths", **small, seeds=3, plugins=IDEAS)
    runs = [gptlab.train(**tiny, ffn=ffn, plugins=IDEAS).folder for ffn in ("gelu", "depths")]
    (row,), (single,) = answer["comparisons"], cli("compare", *runs, json=True).json["comparisons"]
    assert row["verdict"]
    assert single["delta"]
    for caveats in (row["caveats"], single["caveats"]):
        assert [text.startswith(caveat) for text in caveats if "depths" in text] == [True]


@pytest.mark.long
def test_mixes_and_ramps_are_judged_on_one_validation_text_at_equal_tokens(small, corpus):
    Path("short.txt").write_text(prose(30, seed=1), encoding="utf-8")
    given = small | {"data": [corpus, "short.txt", corpus], "steps": None, "tokens": 2000}
    answer = run_study(
        "baseline", "mix=1,4,1", "sampler=batch-ramp", **given, seeds=2, plugins=IDEAS
    )
    mixed, ramped = answer["comparisons"]
    assert mixed["verdict"] and ramped["verdict"]
    assert any("reads one --data path for" in text for text in mixed["caveats"])
    assert not any("tokens" in text or "check" in text for text in ramped["caveats"])
    folded = run_study("baseline", "mix=1,0,1", **given | {"out": "folds", "folds": 4})
    assert folded["failed_runs"] == 0


@pytest.mark.long
def test_a_student_is_judged_without_its_teachers_parameters(small, tiny):
    gptlab.train(**tiny | {"steps": 60}, lr=0.01, out="teacher")
    arm = "loss=distill,distill-teacher=teacher"
    answer = run_study("baseline", arm, **small, seeds=2, plugins=IDEAS)
    control, student = answer["tables"][0]["arms"]
    assert student["params"] == student["trainable_params"] == control["params"]
    assert not any("check" in text for text in answer["comparisons"][0]["caveats"])
    assert gptlab.Run(student["runs"][0]).metrics[0]["distill/kl"] > 1


def test_an_ablation_takes_away_an_optimizer_or_its_modifier(small):
    answer = run_study("optimizer=muon+ema", **small, ablate=True, seeds=1)
    arms = answer["tables"][0]["arms"]
    stacks = [gptlab.Run(arm["runs"][0]).settings["optimizer"] for arm in arms]
    assert stacks == ["muon+ema", "adamw+ema", "muon"]
