"""`run-exp scorecard`, and the calibrations that ship."""

import dataclasses
from pathlib import Path

import pytest

from gptlab_experiments.scorecard.rows import HELD_OUT, ROWS
from gptlab_experiments.scorecard.scoring import fit_searched, reversed_settings, score
from gptlab_experiments.study import study
from gptlab_experiments.study.forecast.calibration import load_calibration
from helpers import ROOT
from helpers.protocols import write_protocol


@pytest.fixture
def scorecard(cli, corpus, trained, unchecked, monkeypatch):
    monkeypatch.setattr(study, "check_arms", lambda trials, ignore_cache: trials)
    write_protocol({"plain": {}, "long": {"tokens": 2}}, layers=2, steps=6, warmup=1)
    flags = {"protocol": "lab.py", "data": corpus, "seeds": 1}
    return lambda *words, **more: cli("scorecard", *words, **flags | more)


@pytest.mark.long
def test_a_lab_calibrates_its_own_protocol_and_resumes(scorecard, cli, corpus, trained):
    some = scorecard("relu", "double-batch").ok()
    assert "No calibration was written" in some.err
    assert not Path("lab.calibration.json").exists()
    result = scorecard(json=True).ok().json
    assert len(trained) == len(set(trained)) > 2 * len(ROWS)
    assert [row["name"] for row in result["rows"]] == [*ROWS]
    assert Path(result["calibration"]) == Path("lab.calibration.json").resolve()
    assert Path(result["plot"]).exists()
    flags = {"protocol": "lab.py", "data": corpus, "seeds": 1, "json": True}
    (row,) = cli("study", "baseline", "rope", **flags).ok().json["comparisons"]
    assert row["delta"] == pytest.approx(result["rows"][0]["delta"])
    assert f"held for {result['held_out']['inside']} of" in row["forecast"]["record"]
    assert len(trained) == len(set(trained))
    assert (
        "published Δ inside the interval" in scorecard("rope", "alibi", "relu", "dyt", "swiglu").out
    )


@pytest.mark.long
def test_a_protocols_own_parts_do_not_change_what_a_row_measures(scorecard):
    write_protocol({}, pos="rope", dropout=0.1)
    rows = scorecard("rope", "dropout", "short-decay", json=True).ok().json["rows"]
    assert [bool(row["delta"]) for row in rows] == [True, False, True]
    assert "already has this change" in rows[1]["forecast"]["sentence"]


def test_mistakes_name_their_cause(scorecard, cli, trained):
    scorecard("rop").refused("Did you mean rope?")
    scorecard(seeds="auto").refused("a number of --seeds")
    scorecard(lr=0.1).refused("no option --lr")
    cli("scorecard").refused("Name the protocol")
    assert not trained


def test_a_third_of_at_least_thirty_rows_is_held_out():
    assert len(ROWS) >= 30
    assert 3 * len(HELD_OUT) >= len(ROWS)


@pytest.fixture(params=["proxy", "quick"])
def shipped(request, registry):
    return load_calibration(request.param, registry)


def test_a_shipped_calibration_follows_from_its_rows(shipped):
    assert [(row.name, row.published, row.held_out) for row in shipped.rows] == [
        (name, row.published, name in HELD_OUT) for name, row in ROWS.items()
    ]
    refitted = dataclasses.astuple(fit_searched(shipped.rows))
    assert dataclasses.astuple(shipped.error_model) == pytest.approx(refitted)
    record = score(shipped.protocol, shipped.rows, Path()).held_out
    assert (shipped.held, shipped.tested) == (record.inside, record.rows - record.not_covered)


def test_short_runs_are_known_to_reverse_the_effect_of_momentum(shipped, registry):
    found = reversed_settings(score("", shipped.rows, Path()).rows, registry)
    assert "muon_momentum" in found
    assert found == shipped.reversed_settings


def test_no_forecast_sees_its_own_figure_or_a_held_out_one(shipped):
    before = score("", shipped.rows, Path()).rows
    changed = [
        dataclasses.replace(row, published=9) if row.held_out or row.name == "rope" else row
        for row in shipped.rows
    ]
    after = score("", changed, Path()).rows
    assert (after[0].name, after[0].forecast) == ("rope", before[0].forecast)
    assert after[1].forecast != before[1].forecast


def test_the_manual_has_each_rows_forecast(shipped):
    page = (ROOT / "docs" / "scale.md").read_text(encoding="utf-8").replace("−", "-")
    for row in score("", shipped.rows, Path()).rows:
        (line,) = (
            line
            for line in page.splitlines()
            if line.startswith(f"| `{row.name}` | {row.published:+.3f}")
        )
        ci = row.forecast.ci
        assert ("{:+.3f} to {:+.3f}".format(*ci) if ci else "not-covered") in line
