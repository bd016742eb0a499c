import io
import json
import math
import shutil
from pathlib import Path

import pytest

import gptlab
import gptlab_experiments
from gptlab.api import configure
from gptlab.config import diff, overrides_of
from gptlab.config.resolve import resolve
from helpers import process, prose


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("baseline", {}),
        ("rmsnorm", {"norm": "rmsnorm"}),
        ("swiglu", {"ffn": "swiglu"}),
        ("rope", {"pos": "rope"}),
        ("gqa", {"attn": "gqa"}),
        ("moe", {"ffn": "moe"}),
        ("modern", {"norm": "rmsnorm", "ffn": "swiglu", "pos": "rope", "attn": "gqa"}),
    ],
)
def test_an_experiment_is_the_baseline_plus_its_change(name, change, registry):
    config = resolve(overrides_of(gptlab_experiments.experiment(name)), registry)
    found = diff(resolve([], registry).settings, config.settings)
    assert {key: found[key][1] for key in found if key not in registry.owners} == change


def test_the_run_folder_keeps_its_contract_and_stands_alone(tiny, cli, tmp_path, monkeypatch):
    summary = cli(**tiny | {"tokenizer": "bpe"}, norm="rmsnorm", ffn="swiglu", json=True).json
    folder = Path(summary.pop("folder"))
    assert folder.parent == Path("runs")
    assert folder.name.startswith("rmsnorm+swiglu-")
    assert summary == json.loads((folder / "summary.json").read_text("utf-8"))
    promised = """steps tokens params active_params flops_per_token val_loss val_bpb train_seconds
        tokens_per_second peak_memory_mb"""
    assert all(summary[key] > 0 for key in promised.split())
    assert all(
        json.loads(path.read_text("utf-8"))["format_version"] == 1 for path in folder.glob("*.json")
    )

    assert len({path.stat().st_mode for path in folder.glob("[!.]*")}) == 1

    before = cli("sample", folder, seed=1).ok().out
    shutil.move(folder, "elsewhere")
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "empty"))
    assert cli("sample", "elsewhere", seed=1).out == before


OWN = """
import gptlab
class Half(gptlab.FeedForward):
    def activate(self, hidden):
        return hidden / 2
experiment = gptlab.Experiment("mine", ffn="half", plugins=[gptlab.Variant("ffn", "half", Half)])
"""


def test_a_users_own_experiment_file(tiny, cli):
    Path("my_experiment.py").write_text(OWN, encoding="utf-8")
    folder = cli("my_experiment.py", **tiny, pos="rope", json=True).ok().json["folder"]
    assert Path(folder).name.startswith("mine+rope-")
    cli("sample", folder).refused("my_experiment.py")
    cli("sample", folder, plugin="my_experiment.py").ok()


def test_sampling(tiny, cli, monkeypatch):
    gptlab.train(**tiny | {"steps": 60, "eval_every": 60, "lr": 6e-3}, out="run")

    def sample(**flags):
        return cli("sample", "run", max_tokens=30, json=True, **flags).ok().json

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(temperature=0)["text"] == sample(top_k=1)["text"] == sample(top_p=1e-6)["text"]
    assert len({each["text"] for each in sample(seed=1, samples=3)["samples"]}) == 3
    prompt = "--[bold]今日は_x=1"
    text = sample(prompt=prompt, seed=1)["text"]
    assert text.startswith(prompt)
    assert cli("sample", "run", "--prompt", prompt, max_tokens=30, seed=1).out == text + "\n"
    copied = sample(copied=True, seed=1, stop=False)
    assert len(copied["longest_copy"]) > 2
    assert copied["longest_copy"] in copied["text"]
    assert copied["longest_copy"] in Path(tiny["data"]).read_text(encoding="utf-8")
    for flag in ("temperature", "top_k", "top_p", "max_tokens", "samples"):
        cli("sample", "run", **{flag: -1}).refused(flag.replace("_", "-"))

    typed = io.StringIO("first\nsecond\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    shown = cli("sample", "run", max_tokens=3).ok().out
    assert "> first" in shown
    assert "> second" in shown


def test_eval_on_other_text_and_at_another_context(tiny, cli):
    Path("other.txt").write_bytes(prose(40, seed=9).encode())
    for pos in ("learned", "alibi"):
        gptlab.train(**tiny, pos=pos, out=pos)
    other = cli("eval", "learned", data="other.txt", json=True).json
    assert other["tokens"] == other["bytes"] == Path("other.txt").stat().st_size
    assert other["bpb"] == pytest.approx(other["loss"] / math.log(2))
    losses = {
        cli("eval", "alibi", context=context, json=True).json["loss"] for context in (4, 16, 64)
    }
    assert len(losses) == 3
    cli("eval", "learned", context=8).ok()
    cli("eval", "learned", context=17).refused("only 16 positions")
    cli("eval", "learned", on="test").refused("no test split")


@pytest.mark.parametrize(
    ("words", "params"),
    [
        ("poems --vocab-size 6289", 1_614_720),
        ("poems --vocab-size 6289 --no-tie-embeddings", 1_614_720 + 804_992),
        ("poems --vocab-size 6289 --layers 8 --width 256", 7_961_344),
        ("diary --vocab-size 100277", 98_391_552),
        ("--size gpt2 --vocab-size 50257", 124_439_808),
    ],
)
@pytest.mark.long
def test_inspect_counts_the_reference_models(words, params, cli):
    found = cli("inspect", *words.split(), json=True).ok().json
    assert found["params"] == sum(found["parts"].values()) == params
    assert found["initial_loss"] == pytest.approx(math.log(found["vocab_size"]), abs=0.25)


def test_inspect_shows_shapes_costs_and_a_gpu_that_is_not_here(cli):
    found = cli("inspect", "shakespeare", vocab_size=65, json=True).json
    assert found["flops_per_token"] == 6 * (4 * 12 * 128**2 + 65 * 128) + 12 * 4 * 128 * 64
    assert found["kv_bytes_per_token"] == 4 * 2 * 128 * 4
    shapes = {row["name"]: row["shape"] for row in found["shapes"]}
    assert [shapes[name] for name in ("ids", "blocks.0.ffn.up", "logits")] == [
        [12, 64],
        [12, 64, 512],
        [12, 64, 65],
    ]
    rented = cli("inspect", "moe", vocab_size=65, device="cuda", precision="fp16").ok().out
    assert "on cuda in fp16" in rented
    assert "feed-forward" in rented


@pytest.mark.long
def test_inspects_memory_is_within_a_quarter_of_a_real_runs():
    Path("a.txt").write_text(prose(1500), encoding="utf-8")
    given = {"data": "a.txt", "tokenizer": "byte", "device": "cpu", "json": True}
    given |= {
        "width": 256,
        "context": 128,
        "batch_size": 32,
        "dropout": 0.1,
        "steps": 3,
        "eval_every": 3,
    }
    measured = process(**given).ok().json["peak_memory_mb"]
    assert measured > 800
    assert process("inspect", **given).json["memory_mb"] == pytest.approx(measured, rel=0.25)


@pytest.mark.long
def test_a_capped_head_keeps_the_chunked_losss_saving_in_a_real_process():
    given = {"vocab_size": 30_000, "layers": 1, "width": 32, "context": 128, "batch_size": 16}
    given |= {"lm_head": "softcap", "device": "cpu", "json": True}
    measured = process("bench", **given).ok().json["peak_memory_mb"]
    assert process("inspect", **given).json["memory_mb"] == pytest.approx(measured, rel=0.3)


@pytest.mark.long
def test_bench_reports_figures_that_agree_with_each_other(cli):
    given = {"vocab_size": 65, "layers": 1, "steps": 50, "device": "cpu", "json": True}
    found, model = cli("bench", **given).ok().json, cli("inspect", **given).json
    assert found["tokens_per_second"] == pytest.approx(16 * 64 / found["step_ms"] * 1e3)
    assert found["expected_seconds"] == pytest.approx(50 * found["step_ms"] / 1e3)
    achieved = model["flops_per_token"] * found["tokens_per_second"]
    assert found["mfu"] == pytest.approx(achieved / found["peak_flops"])
    assert found["peak_memory_mb"] > 100


@pytest.mark.parametrize(
    ("name", "flags", "changes"),
    [
        ("baseline", {"width": 512, "bias": False}, ["width=512", "bias=false"]),
        ("baseline", {"lr": 0.01, "tokens": 99}, ["tokens=99", "lr=0.01"]),
        ("shakespeare", {"lr": 2e-3, "stride": 64}, ["stride=64", "lr=0.002"]),
        ("diary", {"qkv_bias": True}, ["qkv-bias=true"]),
        ("speedrun", {"qk_norm": None, "min_lr": 2e-3}, ["qk-norm=none", "min-lr=0.002"]),
    ],
)
def test_a_name_says_what_was_changed_and_not_what_follows(name, flags, changes, registry):
    own = overrides_of(gptlab_experiments.experiment(name))
    assert list(configure(name, own, [flags], registry).labels.changes) == changes


def test_words_after_data_and_a_training_file_do_not_change_what_is_read(tiny, cli):
    Path("my_experiment.py").write_text(OWN, encoding="utf-8")
    data = tiny.pop("data")
    loss = cli("--data", data, "my_experiment.py", **tiny, out="a/run", json=True).json["val_loss"]
    assert gptlab.Run("a/run").settings["ffn"] == "half"
    Path("a.toml").write_text(
        f"data = {json.dumps(data)}\nsteps = 9\nplugin = 'my_experiment.py'", encoding="utf-8"
    )
    assert cli("eval", "a/run", config="a.toml", json=True).json["loss"] == loss
    assert cli("eval", "--data", data, "a/run", config="a.toml", json=True).json["loss"] != loss
    cli("eval", "a/run", config="a.toml", max_documents=1).refused("--max-documents")
    Path("a.toml").write_text("temprature = 1", encoding="utf-8")
    cli("sample", "a/run", config="a.toml").refused("--temprature")
