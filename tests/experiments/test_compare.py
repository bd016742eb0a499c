import json
import math
from pathlib import Path

import pytest
import scipy.stats
import torch

import gptlab
from gptlab_experiments import run_study
from helpers import ROOT, InterruptAt, prose


def losses(tiny, seeds, key="val_loss", **settings):
    return [gptlab.train(**tiny | settings, seed=seed).summary[key] for seed in seeds]


def everything():
    return sorted(Path("runs").iterdir())


@pytest.mark.draws
def test_runs_are_paired_by_seed_against_the_baseline(tiny, cli):
    rope, baseline = losses(tiny, [2, 0, 1, 7], pos="rope"), losses(tiny, [2, 0, 1])
    Path("runs/notes.txt").touch()
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, seed=7, plugins=[InterruptAt(2)])
    outcome = cli("compare", *everything(), margin=0, json=True).ok()
    (row,) = outcome.json["comparisons"]
    assert [row[key] for key in ("arm", "control", "metric", "seeds")] == [
        "rope",
        "baseline",
        "val_loss",
        3,
    ]
    assert row["ci"] == pytest.approx(
        tuple(scipy.stats.ttest_rel(rope[:3], baseline).confidence_interval())
    )
    assert row["differences"] == {"pos": ["learned", "rope"], "rope_theta": [None, 10000]}
    assert "notes.txt" in outcome.err
    assert "has not finished" in outcome.err
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")

    (turned,) = cli("compare", "runs", control="rope", json=True).json["comparisons"]
    assert turned["delta"] == pytest.approx(-row["delta"])
    cli("compare", "runs", control="roep").refused("Did you mean rope?")
    cli("compare", "runs/notes.txt").refused("no finished run")


def test_each_corpus_has_its_own_table_and_one_seed_has_no_verdict(tiny, cli):
    Path("[red]$other^$.txt").write_bytes(prose(500, seed=3).encode())
    for settings in ({}, {"lr": 0.02}, {"data": "[red]$other^$.txt"}):
        losses(tiny, [0], **settings)
    answer = cli("compare", *everything(), json=True).json
    (row,) = answer["comparisons"]
    assert (row["arm"], row["ci"], row["verdict"]) == ("baseline lr=0.02", None, None)
    assert row["delta"] < 0
    shown = cli("compare", *everything()).ok().out
    assert shown.count("bits/byte") == len(answer["tables"]) == 2
    assert "[red]$other^$.txt" in shown


@pytest.mark.long
def test_what_is_unfair_is_said_beside_the_verdict(tiny, cli):
    tiny |= {"tokenizer": "char"}
    control = losses(tiny, [0, 1], "val_bpb")
    bpe = losses(tiny, [0, 1], "val_bpb", tokenizer="bpe")
    for settings in ({"split": "80/20"}, {"width": 64}, {"batch_size": 300}, {"lr": 1e30}):
        losses(tiny, [0, 1], **settings)
    answer = cli("compare", *everything(), json=True).json
    rows = {row["arm"].split()[-1].partition("=")[0]: row for row in answer["comparisons"]}
    caveats = {name: "; ".join(row["caveats"]) for name, row in rows.items()}

    assert rows["tokenizer"]["metric"] == "val_bpb"
    assert rows["tokenizer"]["delta"] == pytest.approx((sum(bpe) - sum(control)) / 2)
    arm = answer["tables"][0]["arms"][0]
    assert rows["tokenizer"]["margin"] == pytest.approx(0.02 * arm["val_bpb"] / arm["val_loss"])
    assert rows["tokenizer"]["margin"] < 0.02 / math.log(2)
    assert rows["split"]["verdict"] is rows["split"]["delta"] is None
    assert "other validation text" in rows["split"]["sentence"]
    assert "more FLOPs" in caveats["width"]
    assert "untuned" in caveats["width"]
    assert "unequal tokens" not in caveats["width"]
    assert "unequal tokens" in caveats["batch-size"]
    assert "epochs over the data" in caveats["batch-size"]
    assert rows["lr"]["verdict"] == "diverged"
    assert "diverged at seed 0,1" in caveats["lr"]


class FailsOnce:
    @gptlab.hookimpl
    def gptlab_listeners(self):
        def listen(event):
            if isinstance(event, gptlab.events.Started):
                assert (event.record["options"]["pos"], event.record["options"]["seed"]) != (
                    "rope",
                    1,
                )

        return [listen]


@pytest.mark.long
def test_a_studys_folder_gives_the_studys_answer_unless_a_flag_asks_for_another(tiny, cli):
    for seeds in (3, 4):
        arms, flags = ("baseline", "rope", "swiglu"), tiny | {"margin": 0.5, "seeds": seeds}
        run_study(*arms, **flags, out="s", plugins=[FailsOnce()])
    rope, swiglu = own = json.loads(Path("s/study.json").read_text(encoding="utf-8"))["comparisons"]
    assert (rope["verdict"], rope["caveats"][0]) == ("equivalent", "rope failed at seed 1")
    assert "20% false positives" in swiglu["caveats"][-1]
    alone = cli("compare", "s", json=True).json
    assert (alone["comparisons"], alone["margin"]) == (own, 0.5)

    for settings in ({}, {"pos": "alibi"}):
        losses(tiny, [0], **settings)
    loose, *rest = cli("compare", "runs", "s", json=True).json["comparisons"]
    assert (loose["margin"], rest) == (0.02, [row | {"table": 1} for row in own])

    strict, _ = cli("compare", "s", margin=0, json=True).json["comparisons"]
    assert strict["verdict"] != "equivalent"
    assert (strict["ci"], strict["caveats"]) == (rope["ci"], rope["caveats"])
    for row in cli("compare", "s", control="rope", json=True).json["comparisons"]:
        assert (row["control"], row["margin"]) == ("rope", 0.5)
        assert {rope["caveats"][0], rope["caveats"][-1]} <= set(row["caveats"])


def test_so_does_one_that_the_first_release_stored(cli):
    folder = ROOT / "tests" / "format-1" / "extended-study"
    own = json.loads((folder / "study.json").read_text("utf-8"))["comparisons"]
    (row,) = cli("compare", folder, json=True).json["comparisons"]
    interval, lrs = row.pop("interval"), (row.pop("lr"), row.pop("control_lr"))
    assert ([row], lrs) == (own, (0.02, 0.02))
    assert interval["low"]["t"] == pytest.approx(scipy.stats.t.ppf(0.975, 2))


def test_a_run_that_ends_worse_than_untrained_has_diverged(tiny, cli):
    cli(**tiny, out="fine").ok()
    outcome = cli(**tiny, lr=3, grad_clip=0, out="wild", json=True)
    assert (outcome.code, outcome.json["status"]) == (1, "diverged")
    assert "worse than untrained" in outcome.err
    loss = gptlab.Run("wild").metrics[-1]["train/eval_loss"]
    assert 20 < loss < math.inf
    (row,) = cli("compare", "fine", "wild", json=True).json["comparisons"]
    assert row["verdict"] == "diverged"

    stored = outcome.json | {"status": "finished", "train_loss": loss, "val_loss": loss}
    del stored["diverged_step"], stored["diverged_module"]
    Path("wild/summary.json").write_text(
        json.dumps(stored), encoding="utf-8"
    )  # as the first release wrote it
    answer = cli("compare", "fine", "wild", json=True).json
    assert answer["comparisons"][0]["verdict"] == "diverged"
    assert answer["tables"][0]["arms"][1]["val_loss"] is None


def test_neither_a_poor_start_nor_overfitting_is_divergence(tiny):
    class Loud(torch.nn.LayerNorm):
        def __init__(self, spec):
            super().__init__(spec.width)
            torch.nn.init.constant_(self.weight, 50)

    loud = gptlab.train(
        **tiny, lr=1e-4, norm="loud", plugins=[gptlab.Variant("norm", "loud", Loud)]
    )
    Path("two.txt").write_text("abcd" * 450 + "wxyz" * 50, encoding="utf-8")
    by_heart = gptlab.train(**tiny | {"data": "two.txt", "steps": 60}, lr=0.03, weight_decay=0)
    assert min(loud.summary["train_loss"], by_heart.summary["val_loss"]) > math.log(257) + 1
    assert loud.summary["status"] == by_heart.summary["status"] == "finished"


def test_a_users_own_study_json_is_not_taken_for_a_studys(tiny, cli):
    Path("study.json").write_text('{"title": "my notes"}', encoding="utf-8")
    cli("compare", gptlab.train(**tiny).folder).ok()


def test_a_name_cannot_drive_the_terminal_even_through_a_pipe(tiny, cli):
    for seed in range(2):
        gptlab.train(**tiny, seed=seed)
        gptlab.Experiment("evil\x1b]0;title\x07\x9b2J", pos="rope").run(**tiny, seed=seed)
    outcome = cli("compare", "runs").ok()
    assert outcome.out.count("evil\ufffd]0;title") > 1
    assert not {"\x1b", "\x07", "\x9b"} & {*outcome.out, *outcome.err}


def test_the_seeds_still_needed_are_called_a_guess(tiny, cli, unchecked):
    for salt in (0, 1):
        losses(tiny, [0, 1], init_salt=salt)
    (row,) = cli("compare", "runs", margin=0, json=True).json["comparisons"]
    assert row["sentence"].endswith("seeds might decide it, a rough guess from the 2 so far.")
