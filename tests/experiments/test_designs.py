"""--ladder, --multiplier, --factorial, --ablate, a crossed --vary and named arms."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import gptlab
from gptlab.config import diff, parse_overrides
from gptlab_experiments import run_study
from gptlab_experiments.study.design import configure_arms
from gptlab_experiments.study.parse_arms import parse_arms
from gptlab_experiments.study.plan import Plan
from helpers import prose


@pytest.fixture
def changes(registry):
    """What each arm changes, without training any."""

    def of(*arms, flags=None, **options):
        plan = Plan(
            parse_arms(arms, registry), [parse_overrides(flags or {}, registry)], options, ""
        )
        (group,) = configure_arms(plan, registry)
        (_, control), *others = group.items()
        found = {arm.name: diff(control.settings, config.settings) for arm, config in others}
        return {
            name: {key: new for key, (old, new) in own.items() if None not in (old, new)}
            for name, own in found.items()
        }

    return of


def first_runs(answer):
    return [[gptlab.Run(arm["runs"][0]) for arm in table["arms"]] for table in answer["tables"]]


@pytest.mark.draws
@pytest.mark.long
def test_a_ladder_keeps_the_head_size_and_the_tokens_for_each_parameter(tiny, cli, trained):
    Path("a.txt").write_text(prose(1500), encoding="utf-8")
    tiny |= {"data": "a.txt", "steps": 16, "eval_every": 99, "lr": 0.01, "seeds": 2, "json": True}
    cli("study", "baseline", "rope", **tiny).ok()
    trained.clear()
    outcome = cli("study", "baseline", "rope", ladder="64,16,32", **tiny)
    answer = outcome.ok().json
    assert not [label for label in trained if "width=32" in label]
    for runs, width in zip(first_runs(answer), (16, 32, 64), strict=True):
        blocks = (12 * width**2 + 13 * width) / (12 * 32**2 + 13 * 32)
        for run in runs:
            assert (run.settings["width"], run.settings["heads"]) == (width, width // 8)
            assert run.record.steps == round(16 * blocks)
            assert run.settings["lr"] == pytest.approx(0.01 * 32 / width, rel=1e-3)
    (trend,), rows = answer["trends"], answer["comparisons"]
    assert [row["vary"] for row in rows] == [{"width": width} for width in (16, 32, 64)]
    flops = [runs[0].metrics[-1]["flops"] for runs in first_runs(answer)]
    slope = np.polyfit(np.log2(flops), [row["delta"] for row in rows], 1)[0]
    assert (trend["arm"], trend["slope"]) == ("rope", pytest.approx(slope))
    assert trend["ci"][0] < slope < trend["ci"][1]
    assert "too short" not in outcome.err
    assert Path(answer["folder"], "trends.png").exists()
    assert cli("compare", answer["folder"], json=True).json["trends"] == [trend]
    assert cli("compare", answer["folder"]).out.startswith(trend["sentence"])


@pytest.mark.long
def test_a_ladder_warns_of_a_short_text_and_leaves_mups_learning_rate_alone(tiny, cli, trained):
    Path("short.txt").write_text(prose(150), encoding="utf-8")
    tiny |= {"data": "short.txt", "init": "mup", "lr": 0.01, "seeds": 1, "json": True}
    outcome = cli("study", "baseline", "rope", ladder="32,64", **tiny).ok()
    assert "too short for width=64" in outcome.err
    assert ["too short" in str(row["caveats"]) for row in outcome.json["comparisons"]] == [0, 1]
    assert "too short" in str(outcome.json["trends"][0]["caveats"])
    settings = [runs[0].settings for runs in first_runs(outcome.json)]
    assert {(each["lr"], each["mup_base_heads"]) for each in settings} == {(0.01, tiny["heads"])}
    assert len({each["heads"] for each in settings}) == 2


@pytest.mark.long
def test_a_ladders_widths_take_seeds_together_until_the_trend_is_decided(tiny, trained):
    tiny |= {"steps": 8, "eval_every": 99, "ladder": (16, 32), "seeds": "auto", "max_seeds": 5}
    answer = run_study("baseline", "lr=0.02", "placebo", margin=0, **tiny)
    assert [row["seeds"] for row in answer["comparisons"]][1::2] == [5, 5]
    fast, placebo = answer["trends"]
    assert (fast["trend"], placebo["trend"]) == ("growing", "unresolved")
    assert {row["seeds"] for row in answer["comparisons"][::2]} == {fast["seeds"]}


@pytest.mark.long
def test_the_control_with_half_as_many_steps_again_is_worth_that(tiny, cli, trained):
    tiny |= {"steps": 16, "eval_every": 99, "seeds": 3, "multiplier": True, "json": True}
    answer = cli("study", "baseline", "steps=24", "steps=32", "steps=2", **tiny).ok().json
    planted, double, starved = (row["multiplier"] for row in answer["comparisons"])
    for key in ("tokens", "flops"):
        assert planted[key]["value"] == pytest.approx(1.5, rel=0.04)
        assert double[key]["value"] == pytest.approx(2)
    assert planted["seconds"].keys() >= {"value", "ci"}
    assert (starved["tokens"]["value"], starved["tokens"]["ci"]) == (
        None,
        [None, pytest.approx(0.25)],
    )
    budgets = [gptlab.Run(each["runs"][0]) for each in answer["tables"][0]["budgets"]]
    assert [run.summary["steps"] for run in budgets] == [4, 8, 32, 64]
    assert {run.metrics[-1]["train/lr"] for run in budgets} == {budgets[0].metrics[-1]["train/lr"]}
    assert len(trained) == 3 * 7  # steps=32 is one of the budgets
    again = cli("compare", answer["folder"], margin=0.02, json=True).json["comparisons"]
    assert again == answer["comparisons"]


@pytest.mark.long
def test_a_factorial_study_gives_each_pairs_interaction(tiny, cli, trained):
    answer = cli("study", "baseline", "rope", "swiglu", factorial=True, seeds=3, json=True, **tiny)
    rope, swiglu, both = answer.ok().json["comparisons"]
    (pair,) = answer.json["interactions"]
    assert (both["arm"], pair["arms"]) == ("rope + swiglu", ["rope", "swiglu"])
    assert pair["delta"] == pytest.approx(both["delta"] - rope["delta"] - swiglu["delta"])
    assert pair["ci"][0] < pair["delta"] < pair["ci"][1]
    alone = gptlab.train(**tiny, pos="rope", ffn="swiglu").summary["val_loss"]
    assert first_runs(answer.json)[0][-1].summary["val_loss"] == alone
    folder = answer.json["folder"]
    assert cli("compare", folder, json=True).json["interactions"] == [pair]
    assert cli("compare", folder, control="rope", json=True).json["interactions"] == []


def test_changes_combine_in_every_way_and_stack_in_a_slot(changes):
    found = changes("baseline", "gqa", "Gate:attn=gated", "lr=0.01", "placebo", factorial=True)
    assert len(found) == 2**3 - 1 + 1
    assert found["gqa + Gate + lr=0.01"] == {"attn": "gqa+gated", "lr": 0.01, "min_lr": 0.001}
    found = changes("moe", "moe-experts=4", "optimizer=muon,muon-momentum=0.5", factorial=True)
    assert [*found.values()][-1] == {"moe_experts": 4, "optimizer": "muon"}


def test_ablation_takes_each_change_away(changes):
    assert changes("modern", flags={"protocol": "quick"}, ablate=True) == {
        "without rmsnorm": {"norm": "layernorm"},
        "without swiglu": {"ffn": "gelu"},
        "without rope": {"pos": "learned"},
        "without gqa": {"attn": "mha"},
    }
    control = "attn=gqa+gated,ffn=moe,moe-experts=4,dropout=0.1,steps=9,tokenizer=byte"
    assert changes(control, ablate=True) == {
        "without gqa": {"attn": "gated"},
        "without gated": {"attn": "gqa"},
        "without moe": {"ffn": "gelu"},
        "without moe-experts=4": {"moe_experts": 8},
        "without dropout=0.1": {"dropout": 0},
    }
    assert [*changes("optimizer=adamw", flags={"protocol": "quick"}, ablate=True).values()] == [
        {"optimizer": "muon"}
    ]
    assert [*changes("rope", "baseline", ablate=True)] == ["baseline"]


@pytest.mark.long
def test_vary_crosses_its_keys_and_the_command_repeats_them(tiny, cli, trained):
    vary = "--vary", "optimizer=adamw,muon", "--vary", "layers=1,2"
    del tiny["layers"]
    first = cli("study", "Plain:baseline", "My idea:pos=rope", *vary, **tiny, seeds=1, json=True)
    assert [(row["arm"], *row["vary"].values()) for row in first.ok().json["comparisons"]] == [
        ("My idea", optimizer, layers) for optimizer in ("adamw", "muon") for layers in (1, 2)
    ]
    assert first_runs(first.json)[2][1].settings.items() >= {("optimizer", "muon"), ("layers", 1)}
    amended = cli("study", out=first.json["folder"], margin=0.5, json=True).ok().json
    shutil.move(amended["folder"], "runs/old")
    again = cli(*shlex.split(amended["command"])[1:], json=True).ok().json
    assert again["comparisons"] == amended["comparisons"]
    rows = run_study("baseline", vary=vary[1::2], **tiny, seeds=1)["comparisons"]
    assert [(row["arm"], row["vary"]) for row in rows] == [
        ("optimizer=muon", {"layers": layers}) for layers in (1, 2)
    ]
    assert len(trained) == 8


def test_one_vary_names_its_folder_as_the_first_release_did(tiny, cli, trained):
    answer = cli("study", "baseline", vary="dropout=0,0.1", **tiny, seeds=1, json=True).ok().json
    stored = json.loads(Path(answer["folder"], "plan.json").read_text(encoding="utf-8"))
    assert stored["options"]["vary"] == "dropout=0,0.1"


@pytest.mark.skipif(sys.platform == "win32", reason="a:b.py is a file on drive A there")
def test_a_name_goes_before_any_kind_of_arm(registry):
    Path("a:b.py").write_text(
        "import gptlab\nexperiment = gptlab.Experiment('mine', pos='rope')", encoding="utf-8"
    )
    specs = ["A:rope", "a:b.py", "B:a:b.py", "Noise:placebo", "=F(x:y):lr=1", "data=hf:a/b"]
    arms = parse_arms(specs, registry)
    assert [arm.name for arm in arms] == ["A", "mine", "B", "Noise", "=F(x:y)", "data=hf:a/b"]
    assert [arm.name for arm in arms if arm.is_placebo] == ["Noise"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("baseline rope --ladder 32", "two or more different widths"),
        ("baseline rope --ladder 32,36", "36 is no multiple"),
        ("baseline width=64 --ladder 32,64", "differs from the control"),
        ("baseline rope --ladder 32,64 --vary width=32,64", "Both --ladder and --vary"),
        ("baseline rope --vary lr=1,2 --vary lr=3,4", "another --vary"),
        ("baseline rope --factorial", "combines 2 to 6 changes"),
        ("baseline swiglu moe --factorial", "cannot make swiglu + moe"),
        ("baseline lr=0.1 lr=0.2 --factorial", "both set --lr"),
        ("baseline steps=9 tokens=999 --factorial", "both set --"),
        ("baseline epochs=9 tokens=999 --factorial", "both set the budget"),
        ("baseline --pos rope --ablate", "no change from the baseline"),
        ("baseline A:rope A:swiglu", "Two arms are called A"),
        ("baseline :rope", "a name, a colon and an arm"),
    ],
)
def test_a_bad_design_is_refused_before_any_work(words, message, tiny, cli):
    cli("study", *words.split(), **tiny).refused(message)
    assert not Path("runs").exists()
