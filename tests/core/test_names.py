"""A user's plugin that has the name, or a flag, of a variant that gptlab ships later."""

import json
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab.plugins import load_registry
from helpers import EXAMPLES, ROOT

GATED = EXAMPLES / "gated.py"
NOTICE = "gated.py takes the place of gptlab's own --attn gated"


def test_only_the_first_releases_names_are_reserved(registry):
    first = """layernorm gelu learned mha prenorm adamw cosine rmsnorm swiglu relu2 moe rope alibi
        none gqa postnorm no-residual muon wsd"""
    in_new_slots = {"plain", "sequential", "linear", "cross-entropy", "gpt2", "shuffled"}
    reserved = {variant.name for variant in registry if variant not in registry.overridable}
    assert reserved == {*first.split(), *in_new_slots}


def test_the_outside_one_wins_with_one_notice_and_each_run_keeps_its_own(cli, tiny):
    assert cli(**tiny, attn="gated", plugin=GATED, out="theirs").ok().err.count(NOTICE) == 1
    assert "takes the place" not in cli(**tiny, attn="gated", out="ours").ok().err
    assert hasattr(gptlab.load("theirs", plugins=[GATED]).module.blocks[0].attn, "inner")
    cli("sample", "theirs").refused("--attn gated", "--plugin", "gated.py")
    with_it, without = (gptlab.load("ours", plugins=p).logits([1, 2]) for p in ([GATED], []))
    assert torch.equal(with_it, without)
    (row,) = cli("compare", "ours", "theirs", plugin=GATED, json=True).ok().json["comparisons"]
    assert "plugin gated.py" in row["differences"]


def test_a_namesake_with_the_same_shapes_is_never_loaded_in_its_place(tiny, capsys):
    source = (ROOT / "variants/gptlab_variants/dyt.py").read_text(encoding="utf-8")
    Path("dyt.py").write_text(source.replace("torch.tanh", "torch.erf"), encoding="utf-8")
    theirs = gptlab.train(**tiny, norm="dyt", dyt_alpha=9, plugins=["dyt.py"])
    assert "dyt.py takes the place" in capsys.readouterr().err
    ours = gptlab.train(**tiny, norm="dyt", dyt_alpha=9)
    assert ours.summary["val_loss"] != theirs.summary["val_loss"]
    for run in (ours, theirs):
        loss = gptlab.load(run.folder, plugins=["dyt.py"]).evaluate()["loss"]
        assert loss == pytest.approx(run.summary["val_loss"], abs=1e-6)
    with pytest.raises(gptlab.GptlabError, match=r"dyt\.py"):
        gptlab.load(theirs.folder)
    tuned = gptlab.train(init_from=ours.folder, data=tiny["data"], steps=1, plugins=["dyt.py"])
    assert {plugin.name for plugin in tuned.record.plugins} == {"gptlab"}


def test_a_flag_is_given_up_like_a_name(registry):
    options = registry.get("attn", "window").options
    mine = load_registry([gptlab.Variant("pos", "window", gptlab.Position, options)])
    assert mine.owners["window_size"].slot == "pos"
    assert ("attn", "window") not in mine


def test_a_study_goes_on_with_the_one_that_it_began_with(cli, tiny, trained):
    cli("study", "baseline", "attn=gated", **tiny, seeds=1, out="study").ok()
    cli("study", out="study", seeds=2, plugin=GATED).ok()
    assert trained[2:] == ["baseline, seed 1", "attn=gated, seed 1"]
    records = [
        json.loads(path.read_text("utf-8")) for path in Path("study").glob("runs/*/config.json")
    ]
    assert {plugin["name"] for record in records for plugin in record["plugins"]} == {"gptlab"}


def test_an_old_run_compares_as_if_it_had_the_new_slots_defaults(old, cli):
    (run,) = Path("study/runs").glob("baseline-*")
    settings = gptlab.Run(run).settings | {"data": "corpus.txt", "wandb": "disabled"}
    assert "lm_head" not in (run / "config.json").read_text(encoding="utf-8")
    gptlab.train(**settings | {"out": "same", "seed": 1})
    gptlab.train(**settings | {"out": "capped", "lm_head": "softcap"})
    answer = cli("compare", run, "same", "capped", json=True).ok().json
    assert [len(arm["runs"]) for arm in answer["tables"][0]["arms"]] == [2, 1]
    expected = {"lm_head": ["linear", "softcap"], "softcap_cap": [None, 30]}
    assert answer["comparisons"][0]["differences"] == expected
