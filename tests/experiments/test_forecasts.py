"""Forecasts: the error model, when a comparison is not covered, and where a forecast is shown."""

import dataclasses
import inspect
import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize

from gptlab.config import protocol_settings
from gptlab.plugins import load_registry
from gptlab.support import write_record
from gptlab_experiments import load_study
from gptlab_experiments.study.compare_runs import open_study
from gptlab_experiments.study.forecast.calibration import Calibration
from gptlab_experiments.study.forecast.calls import forecast
from gptlab_experiments.study.forecast.errors import KNEE, ErrorModel, fit
from gptlab_experiments.study.regimes import regimes_of
from gptlab_experiments.study.report.wandb import _build_tables
from gptlab_variants import rope
from helpers import ROOT, prose
from helpers.protocols import write_protocol

IDEAS = ROOT / "docs" / "ideas"
MODEL = ErrorModel(slope=0.5, half_width=0.4)


def published_changes(random, count):
    """Effects with heavy tails, which small runs exaggerate and measure with uneven noise."""
    published = 0.02 * random.standard_t(2, count)
    noise = random.lognormal(-4, 0.7, (count, 1)) * random.normal(size=(count, 5))
    return [{"": row} for row in 2 * published[:, None] + noise[:, :1] + noise[:, 1:]], published


def test_four_in_five_new_changes_fall_inside_their_intervals():
    random, held = np.random.default_rng(0), []
    for _ in range(100):
        model = fit(*published_changes(random, 29))
        for deltas, published in zip(*published_changes(random, 20), strict=True):
            low, high = model.predict(deltas)[1]
            held.append(low <= published <= high)
    assert 0.77 < statistics.fmean(held) < 0.87


def test_the_slope_has_the_least_absolute_error_on_the_asinh_scale():
    ours, published = 0.05 * np.random.default_rng(1).normal(size=(2, 15))
    published += ours / 2

    def error(slope):
        return np.abs(np.arcsinh(published / KNEE) - slope * np.arcsinh(ours / KNEE)).sum()

    expected = scipy.optimize.minimize_scalar(error).x
    assert fit([{"": [x, x]} for x in ours], published).slope == pytest.approx(expected, abs=1e-4)


def test_the_width_comes_from_errors_on_rows_that_were_left_out():
    """A fit to all four would pass through the largest, and call its error zero."""
    ours, published = KNEE * np.sinh([[0.1, 0.1, 0.1, 2], [0.1, 0.1, 0.1, 1]])
    assert dataclasses.astuple(fit([{"": [x]} for x in ours], published)) == pytest.approx((0.5, 1))


@pytest.mark.parametrize(
    ("deltas", "call"),
    [
        ([-0.12, -0.13, -0.14], "helps"),
        ([0.12, 0.13, 0.14], "hurts"),
        ([0.01, 0.02, 0.03], "too-small"),
        ([0.0, 0.02, 0.6], "too-small"),
    ],
)
def test_the_call_is_whether_the_interval_excludes_zero(deltas, call):
    made = forecast({"": deltas}, MODEL)
    low, high = made.ci
    assert (made.call, low < 0 < high) == (call, call == "too-small")
    assert low < made.delta < high
    assert f"expect {low:+.3f} to {high:+.3f} (80%)" in made.sentence


def test_disagreement_widens_the_interval_about_the_same_centre():
    agree, differ = (MODEL.predict({"a": [-d], "b": [d]}) for d in (0.001, 0.04))
    assert agree[0] == differ[0] == 0
    assert differ[1][1] > 3 * agree[1][1]


def test_a_broken_model_is_not_promised_to_mend_at_scale():
    assert MODEL.predict({"": [2.0, 2.0]})[1][1] == pytest.approx(2)


@pytest.fixture
def study(cli, corpus, trained, unchecked):
    """A study under a calibrated protocol."""
    write_protocol()
    registry = load_registry(["lab.py"])
    described = dict(protocol_settings("lab", registry)), [*regimes_of(registry.protocol("lab"))]
    write_record(
        Path("lab.calibration.json"),
        Calibration("lab", *described, 1, MODEL, 9, 11, ["betas", "muon_momentum"], [], {}),
    )
    flags = {"protocol": "lab.py", "data": corpus, "out": "s", "seeds": 1, "json": True}
    return lambda *words, **more: cli("study", *words, **flags | more)


@pytest.mark.draws
@pytest.mark.long
def test_the_forecast_leads_wherever_the_verdict_goes(study, cli, registry):
    (row,) = study("baseline", "rope").ok().json["comparisons"]
    made = row["forecast"]
    delta, ci = MODEL.predict({"": row["deltas"]})
    assert [made["delta"], *made["ci"]] == pytest.approx([delta, *ci])
    assert made["record"].startswith("Intervals like this one held for 9 of 11")
    terminal, page = cli("compare", "s").ok().out, Path("s/report.html").read_text("utf-8")
    assert terminal.startswith("Forecast for 100M parameters")
    assert page.partition("<h2>")[2].startswith("Forecast for 100M parameters")
    assert Path("s/forecast.png").stat().st_size
    formats = [cli("report", "s", format=name).ok().out for name in ("md", "csv", "latex")]
    for text in (terminal, page, *formats):
        assert made["sentence"].partition(" (80%)")[0] in text
        assert made["record"] in text
    assert load_study("s")["comparisons"][0]["forecast_high"] == made["ci"][1]
    key, (_, rows) = next(iter(_build_tables(*open_study(Path("s"), registry)).items()))
    assert (key, rows[0][:5]) == ("forecasts", ["rope", made["call"], made["delta"], *made["ci"]])


@pytest.mark.long
def test_a_copy_of_a_variant_under_another_name_gets_the_same_forecast(study):
    source = inspect.getsource(rope).replace('"rope"', '"spin"')
    Path("spin.py").write_text(source, encoding="utf-8")
    original, copy = (
        study("baseline", "rope", "pos=spin", plugin="spin.py").ok().json["comparisons"]
    )
    assert original["forecast"]["ci"]
    assert original["forecast"] == copy["forecast"]


def test_a_stored_forecast_is_kept_and_another_control_gets_its_own(study, cli):
    stored = study("baseline", "rope").ok().json["comparisons"][0]["forecast"]
    turned = cli("compare", "s", control="rope", plugin="lab.py", json=True).ok().json
    assert turned["comparisons"][0]["forecast"]["delta"] == pytest.approx(-stored["delta"])
    Path("lab.calibration.json").unlink()
    assert cli("compare", "s", margin=1, json=True).json["comparisons"][0]["forecast"] == stored


@pytest.mark.parametrize(
    ("arms", "flags", "phrases"),
    [
        (["baseline", "rope"], {"lr": 0.02}, ["overrides the protocol's --lr", "scorecard"]),
        (["layers=2", "norm=rmsnorm"], {}, ["overrides the protocol's --layers"]),
        (["baseline", "width=32"], {}, ["the arm changes --width", "--ladder"]),
        (["baseline", "tokens=300"], {}, ["equal tokens"]),
        (["baseline", "loss=mtp"], {"match": "flops"}, ["equal tokens"]),
        (
            ["baseline", "protocol=quick,steps=3,tokenizer=byte"],
            {"eval_tokens": 128},
            ["the arm changes --layers"],
        ),
        (["baseline", "attn=window,window-size=16"], {}, ["no effect", "--context"]),
        (["baseline", "grad-clip=1e9"], {"grad_clip": 1e8}, ["no effect"]),
        (["baseline", "betas=0.5,0.9"], {}, ["reverse the published effect of --betas"]),
        (["baseline", "lr=1e30"], {}, ["diverged", "--tune-lr"]),
        (["baseline", "sampler=batch-ramp"], {"plugin": IDEAS / "batch_ramp.py"}, ["what text"]),
        (["baseline", "linear=lora"], {}, ["frozen", "--ladder"]),
    ],
)
@pytest.mark.long
def test_what_the_calibration_says_nothing_of_is_not_covered(study, arms, flags, phrases):
    made = study(*arms, **flags).json["comparisons"][0]["forecast"]
    assert (made["call"], made["delta"], made["ci"]) == ("not-covered", None, None)
    assert [phrase for phrase in phrases if phrase not in made["sentence"]] == []


@pytest.mark.long
def test_a_mixture_or_a_teacher_is_not_covered(study, cli, corpus):
    Path("more.txt").write_text(prose(3000, seed=1), encoding="utf-8")
    cli(protocol="lab.py", data=corpus, context=32, out="teacher").ok()
    arms = "baseline", "mix=1,3", "loss=distill,distill-teacher=teacher"
    found = study(*arms, "--data=more.txt", plugin=IDEAS / "distill.py").ok().json
    mixed, taught = (row["forecast"] for row in found["comparisons"])
    assert (mixed["ci"], taught["ci"]) == (None, None)
    assert "what text" in mixed["sentence"]
    assert "loaded weights" in taught["sentence"]


@pytest.mark.long
def test_other_variants_and_the_options_that_come_with_them_are_covered(study):
    results = study("modern", "weight-decay=0", "optimizer=muon", precision="fp32").ok().json
    assert all(row["forecast"]["ci"] for row in results["comparisons"])


@pytest.mark.parametrize(
    ("losses", "is_covered"), [((-0.2, 0.2, 0), False), ((-0.2, 0.03, 0), True)]
)
def test_regimes_that_conflict_are_not_covered(study, losses, is_covered):
    control, arm = (each["runs"] for each in study("baseline", "rope").json["tables"][0]["arms"])
    for folders, shifts in ((control, (0, 0, 0)), (arm, losses)):
        for folder, shift in zip(folders, shifts, strict=True):
            path = Path(folder, "summary.json")
            summary = json.loads(path.read_bytes()) | {
                "val_loss": 3 + shift + 1e-4 * (shifts is losses)
            }
            path.write_text(json.dumps(summary), encoding="utf-8")
    made = study("baseline", "rope").ok().json["comparisons"][0]["forecast"]
    assert ("conflict, with -0.200 in plain and +0.200 in long" in made["sentence"]) != is_covered
    assert bool(made["ci"]) == is_covered


def test_fewer_seeds_than_were_calibrated_are_not_covered(study):
    path = Path("lab.calibration.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"seeds": 2}), encoding="utf-8")
    assert "--seeds 2" in study("baseline", "rope").json["comparisons"][0]["forecast"]["sentence"]


def test_text_that_is_read_many_times_is_not_covered(study):
    Path("short.txt").write_text("a cat sat on a mat. " * 2, encoding="utf-8")
    made = study("baseline", "rope", data="short.txt").ok().json["comparisons"][0]["forecast"]
    assert "read their text up to" in made["sentence"]


def test_an_edited_protocol_loses_its_calibration(study):
    write_protocol(lr=0.02)
    outcome = study("baseline", "rope").ok()
    assert "forecast" not in outcome.json["comparisons"][0]
    assert "the protocol lab has changed" in outcome.err


def test_a_damaged_calibration_is_named_before_any_training(study, trained):
    Path("lab.calibration.json").write_text("{", encoding="utf-8")
    study("baseline", "rope").refused("lab.calibration.json is damaged")
    assert not trained
