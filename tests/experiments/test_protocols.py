"""Protocols: named recipes that supply a run's settings unless something overrides them."""

import shutil
from pathlib import Path

import pytest

import gptlab
from gptlab.api import configure
from gptlab.config import diff
from gptlab.model import build_meta_model
from gptlab.model.cost import cost_of
from gptlab_experiments.study.forecast.calibration import load_calibration
from helpers import EXAMPLES, process
from helpers.servers import Wandb

LAB = """"Our lab's recipe."
import gptlab
protocol = gptlab.Experiment(
    "lab", layers=1, width=24, heads=2, context=8, steps=3, optimizer="muon", muon_momentum=0.5,
    tokenizer="bpe", vocab_size=300,
)
"""


@pytest.fixture
def lab(corpus):
    Path("lab.py").write_text(LAB, encoding="utf-8")
    return {"data": corpus, "protocol": "lab.py", "json": True}


def test_a_protocol_overrides_only_the_defaults(lab, cli):
    Path("e.py").write_text(
        "import gptlab\nexperiment = gptlab.Experiment('e', width=16, heads=4)", encoding="utf-8"
    )
    Path("c.toml").write_text("heads = 1\ntokens = 300", encoding="utf-8")
    run = gptlab.Run(cli("e.py", **lab, config="c.toml", context=4).ok().json["folder"])
    wanted = {"protocol": "lab", "layers": 1, "width": 16, "heads": 1, "context": 4, "bias": True}
    assert run.settings.items() >= (wanted | {"steps": None, "muon_momentum": 0.5}).items()
    assert run.record.name == "e"  # and not e+muon
    assert run.record.changes == ("heads=1", "context=4", "tokens=300")


def test_what_replaces_a_protocols_choice_drops_its_options(lab, cli):
    folder = cli(**lab, optimizer="adamw", tokenizer="byte").ok().json["folder"]
    assert "muon_momentum" not in gptlab.Run(folder).settings
    assert gptlab.Run(folder).record.data.vocab_size == 257


def test_every_way_of_giving_settings_takes_a_protocol(lab, cli, corpus):
    Path("c.toml").write_text("protocol = 'lab.py'", encoding="utf-8")
    params = gptlab.train(plugins=["lab.py"], protocol="lab", data=corpus).summary["params"]
    assert cli("inspect", **lab).ok().json["params"] == params
    assert cli("inspect", data=corpus, config="c.toml", json=True).ok().json["params"] == params
    listed = cli("list", plugin="lab.py", json=True).json["protocols"]
    assert [row["name"] for row in listed] == ["gpt2", "proxy", "quick", "standard", "lab"]
    assert listed[-1]["help"] == "Our lab's recipe."


def test_a_protocols_file_brings_its_plugins(lab, cli):
    shutil.copy(EXAMPLES / "gated.py", "gated.py")
    Path("lab.py").write_text(
        LAB.replace("layers=1", "plugins=['gated.py'], attn='gated'"), encoding="utf-8"
    )
    assert gptlab.Run(cli(**lab).ok().json["folder"]).settings["attn"] == "gated"


def test_mistakes_name_their_cause(lab, cli):
    cli(protocol="quik").refused("Did you mean quick?", "--plugin")
    cli(protocol=EXAMPLES / "gated.py").refused("must set `protocol")
    Path("lab.py").write_text(LAB.replace('"lab"', '"quick"'), encoding="utf-8")
    cli(**lab).refused("Two plugins define --protocol quick")


def test_a_run_opens_without_its_protocols_file(lab, cli):
    folder = cli(**lab).ok().json["folder"]
    Path("lab.py").unlink()
    cli("sample", folder, max_tokens=2).ok()


@pytest.mark.long
def test_wandb_records_the_protocol(lab):
    with Wandb() as server:
        process(**lab, device="cpu", env=server.env).ok()
    (id,) = server.runs
    assert server.config(id)["protocol"] == "lab"


def test_quick_is_what_it_was_and_its_control_is_gpt2(registry):
    """Verdicts under one name must mean the same. A better recipe needs a new name."""
    settings = configure("baseline", [], [{"protocol": "quick"}], registry).settings
    plain = configure("baseline", [], [], registry).settings
    assert {key: value for key, (_, value) in diff(plain, settings).items()} == {
        **{"layers": 2, "width": 64, "context": 16, "stride": 16, "batch_size": 64},
        **{"tokenizer": "bpe", "vocab_size": 512, "steps": None, "tokens": 400_000},
        **{"optimizer": "muon", "muon_momentum": 0.85, "muon_lr_scale": 1, "muon_iterations": 5},
        **{"muon_adam_lr_scale": 1},
        **{"schedule": "wsd", "wsd_decay": 0.7, "lr": 0.01, "min_lr": 0, "warmup": "5%"},
        **{"eval_tokens": 131_072, "precision": "fastest"},
    }


def test_proxy_is_what_was_calibrated_and_its_control_is_gpt2(registry):
    config = configure("baseline", [], [{"protocol": "proxy"}], registry)
    assert config.labels.variants == ("muon", "wsd")
    assert len(load_calibration("proxy", registry).regimes) == 4


def test_the_larger_protocols_have_the_budgets_that_they_name(registry):
    def budget(name, vocab_size):
        config = configure("baseline", [], [{"protocol": name}], registry)
        cost = cost_of(build_meta_model(config, vocab_size))
        return cost.params, config.training.tokens, config.training.tokens * cost.flops_per_token

    assert budget("standard", 512)[2] / budget("quick", 512)[2] == pytest.approx(16, rel=0.01)
    params, tokens, _ = budget("gpt2", 50257)
    assert (params, tokens / params) == (124_439_808, pytest.approx(20, rel=0.001))


def test_a_study_is_not_resumed_under_an_edited_protocol(lab, cli, trained):
    cli("study", "baseline", "rope", **lab, seeds=1, out="s").ok()
    cli("resume", "s").refused("Unknown --protocol", "--plugin")
    cli("resume", "s", plugin="lab.py").ok()
    Path("lab.py").write_text(LAB.replace("steps=3", "steps=4"), encoding="utf-8")
    cli("resume", "s", plugin="lab.py").refused("protocol lab has changed")
    assert len(trained) == 2


@pytest.mark.long
def test_a_study_under_quick_reports_what_differs_from_it_and_where_it_misleads(
    corpus, cli, trained
):
    flags = {"protocol": "quick", "data": corpus, "steps": 2, "batch_size": 2, "device": "cpu"}
    flags |= {"folds": 2, "precision": "fp32", "json": True}
    results = cli("study", "rope", "pos=none", "norm=rmsnorm", **flags).ok().json
    assert results["protocol_changes"] == ["rope", "steps=2", "batch-size=2", "precision=fp32"]
    warned = [
        "exaggerate the effect of position encodings" in str(each["caveats"])
        for each in results["comparisons"]
    ]
    assert warned == [True, False]


def test_compare_names_a_run_by_what_its_protocol_changed(tiny, cli, unchecked):
    Path("own.py").write_text(
        "import gptlab\nprotocol = gptlab.Experiment('own', optimizer='sgd')", encoding="utf-8"
    )
    for flags in ({}, {"protocol": "own.py"}):
        cli(**tiny, **flags).ok()
    assert cli("compare", "runs", json=True).json["comparisons"][0]["arm"] == "baseline sgd"
