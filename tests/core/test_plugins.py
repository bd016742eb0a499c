import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gptlab
from gptlab import Output, Variant
from helpers import EXAMPLES, process, rows

GATED = EXAMPLES / "gated.py"


def test_a_loose_files_options_are_flags_help_and_toml_keys(cli, tiny):
    assert "The attention behind the gate" in cli("--help", plugin=GATED).out
    listed = cli("list", plugin=GATED, json=True).json["variants"]
    (gated,) = (variant for variant in listed if variant["name"] == "gated")
    assert (gated["origin"], gated["options"]) == ("gated.py", {"--gated-inner": "mha"})

    Path("a.toml").write_text(
        f'plugin = {json.dumps(str(GATED))}\ngated-inner = "gqa"', encoding="utf-8"
    )
    cli(**tiny, config="a.toml", attn="gated", gqa_kv_heads=1, out="run").ok()
    assert gptlab.Run("run").settings["gqa_kv_heads"] == 1
    assert rows("run")[0]["gated/mean/layer_1"] == 1
    cli(**tiny, plugin=GATED, attn="gated", gated_inner="gated").refused("inside itself")


def test_a_run_never_loads_a_plugin_by_itself(cli, tiny):
    Path("run").mkdir()
    shutil.copy(GATED, "gated.py")
    cli(**tiny, plugin="gated.py", attn="gated", out="run").ok()
    for path in ("gated.py", "run/gated.py"):
        Path(path).write_text("open('ran', 'w')", encoding="utf-8")
    for command in (["sample", "run"], ["eval", "run"], ["export", "run", "x"]):
        cli(*command).refused("--attn gated", "--plugin", "gated.py")
    assert not Path("ran").exists()
    cli("sample", "run", plugin=GATED).ok()


def test_python_source_given_as_data_is_not_run(cli, tiny):
    Path("code.py").write_text("open('ran', 'w')\n" * 20, encoding="utf-8")
    del tiny["data"]
    cli("--data", "code.py", "code.py", **tiny).ok()
    assert not Path("ran").exists()


RUNS = "open('ran', 'w')\n" * 20
RUNS_AS_AN_EXPERIMENT = f"{RUNS}import gptlab\nexperiment = gptlab.Experiment('mine')"


@pytest.mark.parametrize("script", [RUNS, RUNS_AS_AN_EXPERIMENT])
@pytest.mark.parametrize(
    "words",
    [
        "--data notes.md script.py",
        "--data a.py notes.md script.py",
        "--data notes.md script.py z.txt",
        "inspect --data notes.md diary script.py",
        "bench --data notes.md script.py",
        "study baseline rope --data notes.md script.py",
        "baseline --data notes.md run script.py",
        "baseline --data notes.md --plugin=script.py",
    ],
)
def test_data_that_could_be_code_is_refused_before_any_import(words, script, cli):
    for name in ("run", "diary"):
        Path(name).mkdir()
    for name in ("notes.md", "z.txt", "a.py", "run/config.json", "--plugin=script.py"):
        Path(name).write_text("Some notes.", encoding="utf-8")
    Path("script.py").write_text(script, encoding="utf-8")
    cli(*words.split()).refused("script.py follows --data", "Nothing was run")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("inspect --data '*.*' --context 4", 0),
        ("inspect --data notes.md --data script.py --context 4", 0),
        ("inspect baseline --data notes.md script.py --context 4", 0),
        ("--data=notes.md script.py", 2),
        ("--data python-stdlib script.py", 2),
        ("--dataset notes.md script.py", 2),
        ("compare notes.md script.py", 2),
        ("eval run --data notes.md script.py", 2),
    ],
)
def test_the_remedies_read_it_as_text_and_no_other_slip_runs_it(words, code, cli):
    Path("notes.md").write_text("Some notes.", encoding="utf-8")
    Path("script.py").write_text(f"from math import *\n{RUNS}", encoding="utf-8")
    outcome = cli(*shlex.split(words), json=True)
    assert (outcome.code, Path("ran").exists()) == (code, False), outcome.err
    if code == 0:
        assert outcome.json["corpus"]["train"]["documents"] == 2


HOOK = "import gptlab\n@gptlab.hookimpl\ndef {}():\n    return [gptlab.Variant({})]"


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        ("import torch\nimport nothing_such", ["bad.py", "line 2", "nothing_such"]),
        ("def oops(:", ["bad.py", "SyntaxError"]),
        ("x = 1", ["bad.py has no hook"]),
        (HOOK.format("gptlab_variant", ""), ["bad.py", "gptlab_variant"]),
        (HOOK.format("gptlab_variants", "'norm', 'rmsnorm', id"), ["gptlab 0", "and bad.py"]),
        (HOOK.format("gptlab_variants", "'nrom', 'mine', id"), ["Did you mean norm?"]),
        (HOOK.format("gptlab_variants", "'norm', 'My Norm', id"), ["lower-case"]),
    ],
)
def test_a_faulty_plugin_is_named_with_its_error(source, messages, cli):
    Path("bad.py").write_text(source, encoding="utf-8")
    cli("list", plugin="bad.py").refused(*messages)


def test_every_slot_can_return_losses_and_metrics_and_a_listener_hears_all(tiny):
    def telling(name, value):
        one = torch.ones(())
        return Output(value, {f"{name}/loss": one}, {f"{name}/metric": 2 * one})

    class Norm(nn.LayerNorm):
        def forward(self, x):
            return telling("norm", super().forward(x))

    class FeedForward(gptlab.FeedForward):
        def forward(self, x):
            return telling("ffn", super().forward(x))

    class Position(gptlab.Position):
        def embed(self, x, positions):
            return telling("embed", x)

        def transform(self, q, k, positions):
            return telling("transform", (q, k))

        def bias(self, queries, keys):
            return telling("bias", torch.zeros(()))

    class Attention(gptlab.Attention):
        def merge(self, y):
            return telling("attn", super().merge(y))

    class Block(gptlab.Block):
        def forward(self, x, context):
            extras = gptlab.Extras()
            return extras.attach(telling("block", extras.take(super().forward(x, context))))

    heard = []

    class Listening:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            return [heard.append]

    builders = {"ffn": FeedForward, "pos": Position, "attn": Attention, "block": Block}
    builders["norm"] = lambda spec: Norm(spec.width)
    plugins = [Listening(), *(Variant(slot, "mine", build) for slot, build in builders.items())]
    run = gptlab.train(**tiny, **dict.fromkeys(builders, "mine"), qk_norm="mine", plugins=plugins)

    row = run.metrics[-1]
    for name in ("norm", "ffn", "transform", "bias", "attn", "block"):
        assert (row[f"{name}/loss"], row[f"{name}/metric/layer_1"]) == (1, 2)
    assert (row["embed/loss"], row["embed/metric"], row["norm/metric"]) == (1, 2, 2)
    kinds = [type(event).__name__ for event in heard]
    assert (kinds[0], kinds.count("Stepped"), kinds[-2:]) == ("Started", 6, ["Sampled", "Ended"])
    assert [
        event.metrics for event in heard if isinstance(event, gptlab.events.Logged)
    ] == run.metrics
    assert run.sample("the", max_tokens=3).startswith("the")


@pytest.mark.long
def test_the_example_package_installs_and_a_broken_neighbour_is_only_named(tiny, tmp_path):
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", site, EXAMPLES.parent], check=True, capture_output=True)
    broken = site / "broken-1.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[gptlab]\nbroken = no_such_module\n")
    env = {"PYTHONPATH": str(site)}

    checked = process("check", gated_inner="gqa", pos="rope", json=True, env=env).ok()
    assert "Plugin broken failed to import: ModuleNotFoundError" in checked.err
    assert {(f["variant"], f["status"]) for f in checked.json["findings"]} == {
        ("gated", "passed"),
        ("latent", "passed"),
    }
    process(**tiny, attn="gated", gated_inner="latent", latent_rank=5, out="run", env=env).ok()
    record = json.loads(Path("run/config.json").read_text(encoding="utf-8"))
    assert record["cost"]["kv_bytes_per_token"] == 2 * 5 * 4
    with pytest.raises(gptlab.GptlabError, match="install the package example-attention"):
        gptlab.load("run")


def test_the_public_api_is_what_was_promised():
    import gptlab_experiments

    assert gptlab_experiments.__all__ == ["experiment", "load_study", "run_study"]
    promised = """Attention Block Context Experiment Extras FeedForward Finding FusedLinear
        GptlabError OptimizerSpec Output Position Run ScheduleSpec Spec TrainedModel Variant check
        declare events gelu hookimpl load option resume train
        Embedding Head Init Modifier Prediction Stack Weight DataFile Format
        Branch LinearSpec OptimizerModifier Sampler SamplerSpec Update WeightUpdate Task TaskSpec"""
    assert {name for name in gptlab.__all__ if hasattr(gptlab, name)} == set(promised.split())


def test_a_plugin_may_depend_on_depth_and_build_its_tables_lazily(tiny):
    class Lazy(gptlab.FeedForward):
        def __init__(self, spec):
            super().__init__(spec)
            self.depth, self.table = spec.layer / (spec.layers - 1), None
            self.gate = nn.Linear(spec.width, 1)
            nn.init.constant_(self.gate.bias, -4)

        def forward(self, x):
            if self.table is None:
                self.table = torch.full(x.shape[-1:], 1 + self.depth)
            return super().forward(x) * self.table * self.gate(x).sigmoid()

    run = gptlab.train(**tiny, ffn="lazy", plugins=[Variant("ffn", "lazy", Lazy)])
    assert run.load().module.blocks[0].ffn.gate.bias.item() == pytest.approx(-4, abs=0.1)


SECOND_IS_SPARSE = HOOK.format(
    "gptlab_variants", "'ffn', 'mixed', lambda s: s.build('ffn', 'moe' if s.layer else 'gelu')"
)


def test_a_variant_built_by_name_is_selected_like_any_other(tiny, cli):
    Path("mixed.py").write_text(SECOND_IS_SPARSE, encoding="utf-8")
    flags = {"plugin": "mixed.py", "moe_experts": 3}
    cli(**tiny, **flags, ffn="mixed", out="run").ok()
    record = json.loads(Path("run/config.json").read_text(encoding="utf-8"))
    assert (record["options"]["moe_experts"], record["options"]["moe_top_k"]) == (3, 2)
    assert any(["ffn", "moe"] in plugin["variants"] for plugin in record["plugins"])
    assert gptlab.load("run", plugins=["mixed.py"]).module.blocks[1].ffn.router.out_features == 3
    cli(init_from="run", data=tiny["data"], steps=1, plugin="mixed.py", out="tuned").ok()
    assert gptlab.Run("tuned").settings["moe_experts"] == 3
    cli("check", **flags).ok()
    cli(**tiny | {"layers": 1}, **flags, ffn="mixed").refused("--moe-experts belongs to moe")

    mixed = gptlab.Experiment("mixed", ffn="mixed", moe_experts=3, plugins=["mixed.py"])
    assert "moe_experts" not in mixed.run(**tiny, ffn="gelu").settings


@pytest.mark.long
def test_the_options_of_a_variant_built_by_name_key_a_studys_runs(tiny, cli, trained):
    Path("mixed.py").write_text(SECOND_IS_SPARSE, encoding="utf-8")
    for experts in (3, 4):
        flags = {"plugin": "mixed.py", "moe_experts": experts, "seeds": 1, "out": "s", "json": True}
        (row,) = cli("study", "baseline", "ffn=mixed", **tiny, **flags).ok().json["comparisons"]
        assert row["differences"]["moe_experts"] == [None, experts]
    assert trained == ["baseline, seed 0", "ffn=mixed, seed 0", "ffn=mixed, seed 0"]
