"""A report says all that its numbers rest on: intervals, learning rates and caveats."""

import csv
import io
import itertools
import json
import math
import re
import statistics
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import scipy.stats

import gptlab
from gptlab_experiments import load_study, run_study
from gptlab_experiments.study.arms import Candidate
from gptlab_experiments.study.compare_runs import open_study
from gptlab_experiments.study.report import style, wandb
from gptlab_experiments.study.report.page import write_plots, write_report
from gptlab_experiments.study.verdict.statistics import explain_interval, judge

NUMBER = r"[-+]?\d+(?:\.\d+)?"
DESIGNS = {
    "plain": (["rope"], {"seeds": 3}),
    "several arms": (["rope", "rmsnorm", "placebo"], {"seeds": 2}),
    "auto": (["rope", "lr=0.02"], {"seeds": "auto", "max_seeds": 5}),
    "folds": (["rope"], {"folds": 3, "seeds": 2}),
    "tuned": (["optimizer=muon"], {"seeds": 2, "tune_lr": True, "lr": 0.05}),
}


@pytest.fixture
def small(tiny, trained, unchecked):
    return tiny | {"layers": 1, "width": 8, "heads": 2, "steps": 4, "eval_every": 2, "out": "s"}


def numbers(text):
    return [*map(float, re.findall(NUMBER, text))]


def plain_text(text):
    """Undo LaTeX's and Markdown's spelling of the signs in a formula."""
    signs = {r"$\pm$": "±", "$-$": "-", "−": "-", r"\textperiodcentered{}": "·", r"$\Delta$": "Δ"}
    for written, sign in (signs | {r"\textsurd{}": "√", "\\": "", "{": "", "}": ""}).items():
        text = text.replace(written, sign)
    return text


def printed_sums(text):
    """Work out each "Interval: ..." in the text, as a reader with a calculator would."""
    term = rf"({NUMBER}) ([-+±]) ({NUMBER}) · ({NUMBER}) (?:/ √(\d+)|· √\(1/(\d+) \+ 1/(\d+)\))"
    limits = []
    for mean, sign, t, sd, n, folds, others in re.findall(term, text):
        error = float(sd) * math.sqrt(1 / int(n) if n else 1 / int(folds) + 1 / int(others))
        signs = {"-": [-1], "+": [1], "±": [-1, 1]}[sign]
        limits += [float(mean) + each * float(t) * error for each in signs]
    return limits


def from_paper(text, separator):
    """Return the limits that a paper's table prints, and those that follow from the rest of it."""
    text = plain_text(text)
    header, *rows = (
        [cell.strip() for cell in line.strip("| ").split(separator)]
        for line in text.splitlines()
        if separator in line and "---" not in line
    )
    rows = [dict(zip(header, row, strict=True)) for row in rows[1:]]
    printed = [limit for row in rows for limit in numbers(row["95% confidence interval"])]
    computed = printed_sums(text)
    for row in (row for row in rows if row.get("t")):
        (delta, sd), t = numbers(row["Δ ± sd"]), float(row["t"])
        n = int(row.get("Folds", row["Seeds"]))
        shared = re.search(r"√\(1/n \+ 1/(\d+)\)", text)
        error = sd * math.sqrt(1 / n + (1 / int(shared[1]) if shared else 0))
        computed += [delta - t * error, delta + t * error]
        count = int(re.search(r"Bonferroni's correction for (\d+) comparison", text)[1])
        students = scipy.stats.t.ppf(1 - 0.025 / count, n - 1)
        assert t > students if "alpha spending" in text else t == pytest.approx(students, abs=1e-3)
    return printed, computed


def from_columns(row):
    """Return the limits that follow from a row of the CSV, of `load_study` or of W&B."""
    limits = []
    for side, sign in (("low", -1), ("high", 1)):
        mean, sd, t, k = (float(row[f"ci_{side}_{key}"]) for key in ("mean", "sd", "t", "num_lrs"))
        limits.append(mean + sign * t * sd * math.sqrt(float(row["ci_variance_factor"])))
        if str(row["ci_sequential"]) == "False":
            tail = (1 - float(row["ci_level"])) / 2 / int(row["ci_num_intervals"]) / k
            assert t == pytest.approx(scipy.stats.t.ppf(1 - tail, int(row["ci_n"]) - 1))
    return limits


def wandb_rows(results, groups, key="verdicts"):
    columns, rows = wandb._redact(wandb._build_tables(results, groups)[key], groups)
    return [dict(zip(columns, row, strict=True)) for row in rows]


@pytest.mark.long
@pytest.mark.parametrize("design", DESIGNS)
def test_every_format_gives_what_its_intervals_follow_from(design, small, cli, registry):
    arms, flags = DESIGNS[design]
    answer = run_study("baseline", *arms, **small | flags)
    expected = [limit for row in answer["comparisons"] for limit in row["ci"]]
    rounded = pytest.approx(expected, abs=3e-4)
    for name, separator in (("md", "|"), ("latex", "&")):
        printed, computed = from_paper(cli("report", "s", format=name).ok().out, separator)
        assert (printed, computed) == (rounded, rounded), name
    page = lxml.html.fromstring(Path("s/report.html").read_bytes()).text_content()
    assert printed_sums(page) == rounded
    assert printed_sums(cli("compare", "s").ok().out) == rounded
    _, *in_csv = csv.DictReader(io.StringIO(cli("report", "s", format="csv").out))
    _, *on_wandb = wandb_rows(*open_study(Path("s"), registry))
    for rows in (in_csv, on_wandb, load_study("s")["comparisons"]):
        assert [limit for row in rows for limit in from_columns(row)] == pytest.approx(expected)


@pytest.mark.parametrize("direction", ["lower", "higher"])
@pytest.mark.parametrize("how", [{}, {"sequential": True}, {"folds": 5}], ids=str)
def test_an_intervals_terms_give_the_judged_one_whichever_learning_rates_set_it(direction, how):
    random = np.random.default_rng(0)
    for arm_lrs, control_lrs in itertools.product((1, 3), (1, 3) * 5):
        deltas = random.normal(size=(arm_lrs, 1, 5)) - random.normal(size=(control_lrs, 5))
        lrs = {"candidates": [*map(Candidate, range(arm_lrs))]}
        lrs["control_candidates"] = [*map(Candidate, range(control_lrs))]
        terms = explain_interval(deltas, 1, **how, direction=direction, **lrs)
        limits = []
        for limit, sign in ((terms.low, -1), (terms.high, 1)):
            pair = deltas[limit.lr, limit.control_lr]
            assert (limit.mean, limit.sd) == pytest.approx((pair.mean(), pair.std(ddof=1)))
            limits.append(limit.mean + sign * limit.t * limit.sd * terms.variance_factor**0.5)
        assert limits == pytest.approx(judge(deltas, 0, 1, **how, direction=direction).ci)


@pytest.mark.long
def test_trends_and_interactions_give_their_sums_too(small, cli):
    small |= {"factorial": True, "ladder": "8,16", "seeds": 2}
    answer = run_study("baseline", "rope", "rmsnorm", **small)
    expected = [limit for row in answer["trends"] + answer["interactions"] for limit in row["ci"]]
    text = plain_text(cli("report", "s").ok().out)
    assert sorted(printed_sums(text)) == pytest.approx(sorted(expected), abs=3e-4)
    assert "6 comparisons, and separately for 3 trends, and separately for 2 interactions" in text


def figures_of(folder, registry, monkeypatch):
    figures = {}
    monkeypatch.setattr(style, "save", lambda figure, path: figures.update({path.stem: figure}))
    write_plots(Path(), "png", *open_study(Path(folder), registry))
    return figures


def words_in(figure):
    texts = figure.findobj(lambda artist: hasattr(artist, "get_text"))
    return " ".join(text.get_text() for text in texts)


@pytest.mark.long
def test_a_tuned_study_shows_its_learning_rates_and_what_chose_them(
    small, cli, registry, monkeypatch
):
    small |= {"seeds": 2, "tune_lr": True, "lr": 0.05}
    answer = run_study("baseline", "optimizer=sgd", **small)
    control, arm = lrs = [search["lr"] for search in answer["tuning"]]
    assert control != arm
    assert [answer["comparisons"][0][key] for key in ("control_lr", "lr")] == lrs
    for text in (cli("report", "s").out, cli("report", "s", format="latex").out):
        assert re.search(rf"(?s)Tuned lr.* {control:g} .* {arm:g} .*tuned separately", text)
    in_csv = [*csv.DictReader(io.StringIO(cli("report", "s", format="csv").out))]
    assert [(float(row["lr"]), row["tuned"]) for row in in_csv] == [(lr, "True") for lr in lrs]
    assert [float(row["tuned lr"]) for row in wandb_rows(*open_study(Path("s"), registry))] == lrs

    figures = figures_of("s", registry, monkeypatch)
    for name in ("delta", "intervals", "cost"):
        assert f"(lr {arm:g} against {control:g})" in words_in(figures[name]), name
    for name in ("curves", "metrics"):
        assert f"baseline (lr {control:g})" in words_in(figures[name]), name
    chose, searched = figures["tuning"].axes
    assert not any(line.get_marker() == "*" for line in searched.lines)
    curves, stars = ([line for line in chose.lines if line.get_marker() == m] for m in ".*")
    for summary, curve, star in zip(answer["tables"][0]["arms"], curves, stars, strict=True):
        losses = {}
        for run in map(gptlab.Run, summary["runs"] + summary["runs_at_other_rates"]):
            losses.setdefault(run.settings["lr"], []).append(run.summary["val_loss"])
        drawn = dict(curve.get_xydata().tolist())
        assert drawn == pytest.approx({lr: statistics.fmean(each) for lr, each in losses.items()})
        assert star.get_xydata().tolist() == [[summary["lr"], min(drawn.values())]]


def every_format(folder, cli, registry):
    """Return the text of everything that shows a stored study, by the format's name."""
    results, groups = open_study(Path(folder), registry)
    write_report(Path(), results, groups)
    return {
        **{name: cli("report", folder, format=name).ok().out for name in ("md", "csv", "latex")},
        "html": lxml.html.fromstring(Path("report.html").read_bytes()).text_content(),
        "wandb": str(wandb_rows(results, groups)),
        "load_study": str(load_study(folder)["comparisons"]),
    }


@pytest.mark.long
def test_a_caveat_that_study_json_lacks_reaches_every_format(old, cli, registry, monkeypatch):
    """The first release's tuned studies confirmed one learning rate, and did not say so."""
    path = Path("extended-study/study.json")
    stored = json.loads(path.read_bytes())
    lr = gptlab.Run(next(Path("extended-study/runs").iterdir())).settings["lr"]
    points = [[lr / 2, 4.0], [lr, 3.0], [2 * lr, None]]
    arms = stored["tables"][0]["arms"]
    stored["tuning"] = [{"arm": arm["name"], "lr": lr, "points": points} for arm in arms]
    path.write_text(json.dumps(stored), encoding="utf-8")
    (row,) = cli("compare", "extended-study", json=True).ok().json["comparisons"]
    assert set(row["caveats"]) > set(stored["comparisons"][0]["caveats"])
    assert any("noise of tuning" in caveat for caveat in row["caveats"])
    for name, text in every_format("extended-study", cli, registry).items():
        assert [each for each in row["caveats"] if each not in plain_text(text)] == [], name
    (searched,) = figures_of("extended-study", registry, monkeypatch)["tuning"].axes
    stars = [line.get_xydata().tolist() for line in searched.lines if line.get_marker() == "*"]
    assert stars == [[[lr, 3.0]]] * 2


@pytest.mark.long
def test_a_leak_found_later_withholds_the_verdict_in_every_format(second_release, cli, registry):
    for path in Path("study/runs").glob("ffn=silu-*/config.json"):
        record = json.loads(path.read_bytes())
        path.write_text(json.dumps(record | {"leaks": ["silu"]}), encoding="utf-8")
    for name, text in every_format("study", cli, registry).items():
        assert "silu sees the tokens that it must predict" in text, name


@pytest.mark.long
def test_wandb_gets_a_caveat_whole_but_for_its_paths(small, corpus, registry):
    Path("secret.txt").write_bytes(corpus.read_bytes())
    run_study("baseline", "data=secret.txt", **small, seeds=1)
    results, groups = open_study(Path("s"), registry)
    results.comparisons[0].caveats[:] = ["data=secret.txt failed at seed 1", f"it read {corpus}"]
    rows = wandb_rows(results, groups)
    assert re.fullmatch(r"data=\w{6} failed at seed 1; it read \w{6}", rows[1]["caveats"])
    assert "secret" not in str(rows)


def test_wandb_gets_fewer_points_of_every_curve_if_all_would_not_fit(
    second_release, registry, monkeypatch
):
    from wandb import Table

    assert wandb._MAX_ROWS <= Table.MAX_ROWS
    results, groups = open_study(Path("study"), registry)
    curves = wandb.delta_curves(results, groups)
    long = curves[0].band._make([np.arange(7000.0)] * 4)
    monkeypatch.setattr(wandb, "delta_curves", lambda *_: [c._replace(band=long) for c in curves])
    rows = wandb_rows(results, groups, "delta")
    assert (len(curves), len(rows)) == (2, 10_000)
    for curve in curves:
        tokens = [row["tokens"] for row in rows if row["arm"] == curve.comparison.label]
        assert (tokens[0], tokens[-1], set(np.diff(tokens))) == (0, 6999, {1, 2})
