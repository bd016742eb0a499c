"""--seeds auto and --minutes, through the command."""

import json
import random
import shutil
from pathlib import Path

import lxml.html
import pytest

import gptlab
from gptlab_experiments import run_study
from gptlab_experiments.study.launch import scheduler

ARMS = "baseline", "lr=0.02", "placebo"
"""One that is far better at once, and one that takes more seeds."""


def seeds_of(answer):
    return [row["seeds"] for row in answer["comparisons"]]


@pytest.fixture
def auto(tiny):
    return tiny | {"seeds": "auto", "margin": 0.04, "steps": 12, "eval_every": 12, "json": True}


@pytest.mark.long
def test_each_comparison_stops_when_it_is_decided(auto, cli, trained):
    outcome = cli("study", *ARMS, **auto).ok()
    answer = outcome.json
    assert [row["verdict"] for row in answer["comparisons"]] == ["better", "equivalent"]
    first, last = seeds_of(answer)
    assert 4 <= first < last < 40
    assert len(trained) == first + 2 * last
    assert [len(arm["runs"]) for arm in answer["tables"][0]["arms"]] == [last, first, last]
    looks = [line for line in outcome.err.splitlines() if line.startswith("  placebo at ")]
    assert [line.split()[-1] for line in looks] == ["undecided"] * (last - 4) + ["equivalent"]
    assert "every number of seeds" in Path(answer["report"]).read_text(encoding="utf-8")

    again = cli("compare", answer["folder"], margin=0.04, json=True).json
    assert again["comparisons"] == answer["comparisons"]
    loose = cli("compare", *Path(answer["folder"], "runs").iterdir(), json=True).json
    assert sorted(row["ci"] for row in loose["comparisons"]) == [
        row["ci"] for row in answer["comparisons"]
    ]

    trained.clear()
    short = cli("study", *ARMS, **auto, max_seeds=last - 1, out="runs/short").ok().json
    assert (short["comparisons"][1]["verdict"], trained) == ("inconclusive", [])
    raised = cli("study", out="runs/short", max_seeds=50, json=True).ok().json
    assert raised["comparisons"] == answer["comparisons"]  # with no caveat, for it needs none
    fixed = cli("study", out="runs/short", seeds=3, json=True).ok().json
    assert "both with a count of seeds" in fixed["comparisons"][0]["caveats"][-1]


@pytest.mark.long
def test_the_order_in_which_runs_end_changes_nothing(auto, cli, trained, monkeypatch):
    in_turn = cli("study", *ARMS, **auto, jobs=1, threads=1, out="in-turn").ok().json
    draw = random.Random(0)

    class Dawdles(scheduler.Worker):
        def start(self, job):
            self.job, self.polls = job, draw.randrange(12)

        def is_running(self):
            self.polls -= 1
            return self.polls > 0 or super().start(self.job)

    monkeypatch.setattr(scheduler, "Worker", Dawdles)
    order = trained.copy()
    trained.clear()
    at_random = cli("study", *ARMS, **auto, jobs=7, threads=1, out="at-random").ok().json
    assert trained[: len(order)] != order
    assert at_random["comparisons"] == in_turn["comparisons"]
    assert (
        at_random["tables"][0]["arms"][0]["val_loss"] == in_turn["tables"][0]["arms"][0]["val_loss"]
    )


def test_a_row_that_diverges_or_keeps_failing_takes_no_more_seeds(auto, cli, trained):
    Path("fails.py").write_text(
        "import gptlab\n"
        "def listen(event):\n"
        "    if isinstance(event, gptlab.events.Started) and event.record['arm'] == 'rope':\n"
        "        raise gptlab.GptlabError('no')\n"
        "gptlab_listeners = gptlab.hookimpl(specname='gptlab_listeners')(lambda: [listen])\n",
        encoding="utf-8",
    )
    outcome = cli(
        "study", "baseline", "lr=3,grad-clip=0", "rope", **auto, plugin="fails.py", jobs=1
    )
    assert [row["verdict"] for row in outcome.json["comparisons"]] == ["diverged", None]
    assert (outcome.code, outcome.json["failed_runs"], len(trained)) == (1, 3, 7)


@pytest.mark.long
def test_minutes_end_a_study_with_what_is_known_and_it_goes_on_later(
    auto, cli, trained, monkeypatch
):
    # The clock is the count of runs, so that the test does not depend on the machine's speed.
    with monkeypatch.context() as patch:
        patch.setattr(
            scheduler.Scheduler, "is_past_deadline", property(lambda self: len(trained) >= 13)
        )
        cut = cli("study", *ARMS, **auto, minutes=1, jobs=1).ok().json
    assert (seeds_of(cut), cut["failed_runs"]) == ([4, 4], 0)
    assert "--minutes ended it at 4 seeds" in cut["comparisons"][1]["caveats"][-1]
    whole = cli("study", *ARMS, **auto, jobs=1).ok().json
    assert (whole["folder"], whole["comparisons"][1]["verdict"]) == (cut["folder"], "equivalent")
    assert len(trained) == len(set(trained))


@pytest.mark.parametrize("flags", [{}, {"tune_lr": True}])
def test_a_study_with_no_time_at_all_still_answers(flags, auto, cli, trained):
    answer = cli("study", "baseline", "rope", "placebo", **auto, **flags, minutes=1e-6).ok().json
    assert (seeds_of(answer), trained) == ([0, 0], [])
    assert Path(answer["report"]).exists()


def test_a_search_that_runs_out_of_time_does_not_pass_for_an_untuned_study(tiny, cli, trained):
    cli("study", "baseline", "rope", **tiny, seeds=1).ok()
    answer = cli(
        "study", "baseline", "rope", **tiny, seeds=1, tune_lr=True, minutes=1e-6, json=True
    )
    assert seeds_of(answer.ok().json) == [0]


def test_under_a_protocol_seeds_are_auto_and_a_trial_keeps_only_what_is_read(corpus, trained):
    small = {"data": corpus, "steps": 4, "vocab_size": 300, "batch_size": 2, "eval_tokens": 200}
    answer = run_study("baseline", "rope", protocol="quick", max_seeds=4, **small)
    assert (answer["protocol"], answer["sequential"]) == ("quick", True)
    page = lxml.html.fromstring(Path(answer["report"]).read_bytes()).text_content()
    assert "Protocol: quick, but with vocab-size=300, steps=4, batch-size=2" in page
    run = gptlab.Run(answer["tables"][0]["arms"][1]["runs"][0])
    assert (run.settings["protocol"], run.record.name) == ("quick", "rope")
    assert [row["step"] for row in run.metrics if "val/loss" in row] == [4]
    assert not {"sample.txt", "best.safetensors"} & {path.name for path in run.folder.iterdir()}
    assert run.load("best").sample(max_tokens=5, seed=0) == run.sample(max_tokens=5, seed=0)
    alone = gptlab.train(protocol="quick", pos="rope", **small)
    assert alone.summary["val_loss"] == run.summary["val_loss"]


def test_a_second_idea_costs_only_its_own_runs(tiny, cli, trained):
    flags = tiny | {"seeds": 2, "json": True}
    first = cli("study", "baseline", "rope", **flags).ok().json
    Path("runs/broken").mkdir()
    Path("runs/broken/plan.json").write_text("{", encoding="utf-8")
    trained.clear()
    outcome = cli("study", "baseline", "swiglu", "pos=rope", **flags).ok()
    assert trained == ["swiglu, seed 0", "swiglu, seed 1"]
    assert "Trained 2 runs and reused 4, 4 of them from other studies" in outcome.err
    second = outcome.json
    assert second["comparisons"][1]["deltas"] == first["comparisons"][0]["deltas"]

    shutil.move(second["folder"], "alone")
    shutil.rmtree("runs")
    assert cli("resume", "alone", json=True).ok().json["comparisons"] == second["comparisons"]
    (borrowed,) = Path("alone/runs").glob("pos=rope-s0-*")
    assert gptlab.Run(borrowed).record.arm == "pos=rope"
    assert (
        gptlab.Run(borrowed).record.study
        == json.loads(Path("alone/plan.json").read_text(encoding="utf-8"))["name"]
    )
    cli("sample", borrowed, max_tokens=2).ok()
    assert len(trained) == 2


@pytest.mark.long
def test_runs_are_borrowed_only_under_runs_and_never_past_fresh(tiny, cli, trained):
    def study(**flags):
        trained.clear()
        answer = cli("study", "baseline", "rope", **tiny, seeds=1, json=True, **flags).ok().json
        return len(trained), answer["tables"][0]["arms"][0]["train_seconds"]

    assert study(out="a")[0] == study(out="b")[0] == study(out="runs/a")[0] == 2
    count, seconds = study(out="runs/b", fresh=True)
    assert (count, study(out="runs/week-2/c")) == (2, (0, seconds))
