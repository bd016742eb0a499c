"""Short runs on a little text: --minutes, --keep, training longer, writer, and --folds."""

import json
import shlex
import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import t

import gptlab
import gptlab_experiments
from gptlab.api import configure, timing
from gptlab.config import overrides_of
from gptlab.support import shell_quote
from gptlab.training import Machine
from gptlab_experiments.scripts import writer
from gptlab_experiments.study.verdict.statistics import judge
from helpers import InterruptAt, outcome_of, prose
from helpers.corpora import plain_registry, write


@pytest.fixture
def untimed(tiny):
    return {key: value for key, value in tiny.items() if key not in ("steps", "eval_every")}


@pytest.fixture
def set_step_seconds(monkeypatch):
    """Return a function that sets the measured seconds of a step, with the clock stopped."""

    def set_to(seconds):
        for module in (timing, writer):
            monkeypatch.setattr(module, "seconds_per_step", lambda *a, **k: seconds(a[0]))
        monkeypatch.setattr(timing, "_seconds_since", lambda began: 0)

    return set_to


def test_minutes_become_steps_at_the_start_so_a_resume_is_exact(untimed, set_step_seconds):
    set_step_seconds(lambda _: 1)
    given = untimed | {"eval_tokens": 64, "batch_size": 64, "eval_every": 1000}
    whole = gptlab.train(**given, minutes=0.5, out="whole")
    # 30 s less 8 around it, less 15%, less one validation of 0.4 × 2 × 64 / 1,024 steps.
    assert whole.summary["steps"] == whole.settings["steps"] == 17
    assert whole.metrics[-1]["train/lr"] == pytest.approx(whole.settings["min_lr"])
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**given, minutes=0.5, out="cut", plugins=[InterruptAt(4)])
    set_step_seconds(lambda _: 99)
    assert outcome_of(gptlab.resume("cut").folder) == outcome_of("whole")


def test_timing_leaves_no_trace_in_the_run(untimed, cli):
    summary = cli(**untimed, minutes=0.01, dropout=0.1, out="timed", json=True).ok().json
    cli(**untimed, steps=summary["steps"], dropout=0.1, out="counted").ok()
    assert outcome_of("timed") == outcome_of("counted")
    cli(**untimed, minutes=1, steps=5).refused("--steps and --minutes")
    cli("study", "writer", "placebo", **untimed).refused("trains for a set time", "--steps")


def test_keep_best_ends_with_the_weights_from_before_overfitting(tiny, cli):
    tiny |= {"data": write({"a.txt": prose(60)}), "steps": 120, "eval_every": 10, "lr": 0.01}
    last, best = (gptlab.train(**tiny, keep=keep) for keep in ("last", "best"))
    assert (
        best.summary["val_loss"] == last.summary["best_val_loss"] < last.summary["val_loss"] - 0.1
    )
    assert best.load().evaluate()["bpb"] == best.summary["val_bpb"]
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, keep="best", out="cut", plugins=[InterruptAt(115)])
    assert gptlab.resume("cut").summary["val_bpb"] == best.summary["val_bpb"]
    assert Path("cut/sample.txt").read_bytes() == (best.folder / "sample.txt").read_bytes()


def test_resume_points_to_the_way_to_train_longer_and_that_works(tiny, cli):
    records = json.dumps([{"body": prose(30, seed)} for seed in range(40)])
    tiny |= {"data": write({"a.json": records}), "field": "body", "split": "70/20/10"}
    first = gptlab.train(**tiny, optimizer="muon", muon_momentum=0.5, lr=0.01, out="my run")
    before = outcome_of("my run")
    assert f"--init-from {shell_quote('my run')} --steps 6" in cli("resume", "my run").ok().err
    command = cli("resume", "my run", steps=20).refused("--init-from").err.splitlines()[-1]
    longer = gptlab.Run(cli(*shlex.split(command)[1:], json=True).ok().json["folder"])
    assert longer.record.data == first.record.data
    differing = {key for key, value in longer.settings.items() if first.settings[key] != value}
    assert differing == {"init_from", "steps", "seed", "eval_every"}
    assert longer.summary["val_loss"] < first.summary["val_loss"] - 0.3
    assert outcome_of("my run") == before
    changed = gptlab.train(init_from="my run", lr=1e-4, context=8, optimizer="adamw", steps=1)
    assert (changed.settings["min_lr"], changed.settings["stride"]) == (1e-5, 8)
    write({"a.json": json.dumps(json.loads(records)[:30])})
    assert "has changed since" in cli(init_from="my run").ok().err
    Path(tiny["data"], "a.json").unlink()
    cli(init_from="my run").refused("No text in")


def writer_settings(text, **settings):
    """Return the settings that writer chooses for a text."""
    settings["data"] = write({"a.txt": text})
    config = configure("writer", overrides_of(writer.experiment), [settings], plain_registry())
    return writer.choose_settings(config, Machine.choose(config.machine)).settings


def test_writer_fits_the_text_and_the_machine_and_leaves_flags_alone(set_step_seconds):
    short, long = prose(5000), prose(200_000)
    set_step_seconds(lambda run: run.flops / 1e10)
    slow, brief = writer_settings(long), writer_settings(short)
    assert brief["dropout"] > slow["dropout"] == 0
    assert brief["weight_decay"] > 5 * slow["weight_decay"]
    assert writer_settings(long, minutes=20)["width"] > slow["width"]
    set_step_seconds(lambda run: run.flops / 1e13)
    assert writer_settings(long)["width"] > max(writer_settings(short)["width"], slow["width"])
    assert (writer_settings("吾輩は猫である。" * 99)["tokenizer"], slow["tokenizer"]) == (
        "char",
        None,
    )
    assert (slow["context"], slow["batch_size"]) == (1024, 1)
    assert (
        writer_settings(short, context=64)["batch_size"]
        == 16 * writer_settings(short)["batch_size"]
    )
    given = {"width": 40, "dropout": 0.3, "tokenizer": "byte", "embed": "plain", "attn": "gqa"}
    assert given.items() <= writer_settings(long, **given).items()


def test_a_tidy_sample_follows_the_last_whole_lines_of_the_training_text(tiny):
    files = {"train.txt": prose(300) + "\nthe end\nof", "valid.txt": prose(50, 1)}
    tiny |= {"data": write(files), "tokenizer": "byte", "context": 20, "steps": 60, "lr": 0.01}
    run = gptlab.train(**tiny, tidy_sample=True, seed=3)
    whole = run.load().sample("the end\n", max_tokens=100, top_p=0.8, seed=3, stop=False)
    assert "the end\n" + (run.folder / "sample.txt").read_bytes().decode() == whole


def test_writer_trains_samples_and_trains_further(corpus, cli):
    cli("writer").refused("--data")
    summary = cli("writer", data=corpus, minutes=0.02, out="run", json=True).ok().json
    assert gptlab.Run("run").metrics[-1]["train/lr"] == 0 or summary["steps"] == 1
    assert cli("sample", "run", prompt="the", json=True).ok().json["text"].startswith("the")
    more = gptlab_experiments.experiment("writer").run(init_from="run", steps=3)
    assert more.record.data == gptlab.Run("run").record.data


@pytest.mark.long
def test_folds_are_paired_and_their_interval_is_nadeau_and_bengios(tiny, cli, trained):
    flags = tiny | {"folds": 3, "seeds": 2, "tokenizer": "bpe", "vocab_size": 280, "json": True}
    results = cli("study", "baseline", "lr=0.01", **flags, out="study").ok().json
    (comparison,) = results["comparisons"]
    arms = results["tables"][0]["arms"]
    control, arm = ([*map(gptlab.Run, each["runs"])] for each in arms)
    assert [run.settings["fold"] for run in arm] == ["1/3", "2/3", "3/3"] * 2
    assert [run.record.data for run in arm] == [run.record.data for run in control]
    assert len({run.record.data.val.fingerprint for run in arm}) == 3
    deltas = [
        a.summary["val_loss"] - c.summary["val_loss"] for a, c in zip(arm, control, strict=True)
    ]
    means = [statistics.fmean(deltas[fold::3]) for fold in range(3)]
    half_width = t.ppf(0.975, 2) * ((1 / 3 + 1 / 2) * statistics.variance(means)) ** 0.5
    assert (comparison["folds"], comparison["seeds"], comparison["deltas"]) == (
        3,
        6,
        pytest.approx(means),
    )
    assert comparison["ci"] == pytest.approx(
        [comparison["delta"] - half_width, comparison["delta"] + half_width]
    )
    for again in (("compare", "study", "--margin=0.02"), ("eval", "study"), ("resume", "study")):
        assert cli(*again, json=True).ok().json["comparisons"][0]["ci"] == pytest.approx(
            comparison["ci"]
        )
    assert len(trained) == 12
    assert "Nadeau" in Path("study/report.html").read_text(encoding="utf-8")
    cli("study", "baseline", "rope", **flags | {"seeds": "auto"}).refused("--seeds auto")


def test_the_interval_over_folds_covers_when_they_are_correlated():
    """As Nadeau and Bengio suppose, two folds correlate by the fraction that each validates on."""
    folds, draw = 5, np.random.default_rng(0)
    shared, own = draw.normal(size=(2000, 1)), draw.normal(size=(2000, folds))
    studies = shared * (1 / folds) ** 0.5 + own * (1 - 1 / folds) ** 0.5

    def coverage(**how):
        intervals = [judge(deltas, 0, 1, **how).ci for deltas in studies]
        return statistics.fmean(low < 0 < high for low, high in intervals)

    assert coverage(folds=folds) == pytest.approx(0.95, abs=0.015)
    assert coverage() < 0.9
