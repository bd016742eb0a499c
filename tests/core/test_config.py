import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gptlab
from gptlab.config import format_value
from gptlab.config.resolve import resolve
from gptlab.plugins import load_registry
from gptlab_experiments.cli.dispatch import COMMANDS

REGISTRY = load_registry()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--norm rmsnrom", "Did you mean rmsnorm?\nChoose from: layernorm, rmsnorm"),
        ("basline", "Did you mean baseline?"),
        ("compaer", "Did you mean compare?"),
        ("compaer runs/a runs/b", "Did you mean compare?"),
        ("--stpes 3", "--steps"),
        ("--tokenizer gpt", "Did you mean gpt2?"),
        ("--size gtp2", "Did you mean gpt2?"),
        ("--width 130", "--width 130 is not divisible by --heads 4"),
        ("gqa --gqa-kv-heads 3", "--heads 4 is not divisible by --gqa-kv-heads 3"),
        ("rope --width 12", "head size must be even"),
        ("moe --moe-top-k 9", "more than the --moe-experts 8"),
        ("--moe-experts 4", "Add --ffn moe"),
        ("moe --ffn gelu --moe-experts 4", "Add --ffn moe"),
        ("--steps 5 --epochs 2", "--steps and --epochs both"),
        ("--steps 0", "above 0"),
        ("--steps 2.5", "whole number"),
        ("--lr -1", "above 0"),
        ("--lr nan", "finite"),
        ("--weight-decay inf", "finite"),
        ("--dropout 1", "below 1"),
        ("--min-lr 1", "above --lr"),
        ("--betas 0.9", "2 values"),
        ("--warmup soon", "--warmup takes"),
        ("--checkpoint-every 0", "above zero"),
        ("--split 70/20/20", "add up to 100"),
        ("--vocab-size 100", "at least 257"),
        ("--device tpu", "--device takes"),
        ("--device cuda:63", "not available"),
        ("--width 1000000", "the limit here is"),
        ("--data nowhere", "does not exist"),
        ("poems", "--data"),
        ("diary", "--data"),
        ("--config missing.toml", "missing.toml"),
        ("--steps 1 --steps 2", "--steps is given twice"),
        ("--steps --json", "--steps needs a value"),
        ("rope gqa", "gqa"),
        ("rope --experiment gqa", "both name the experiment"),
        ("export run", "required: DIR"),
        ("resume run --width 9", "no option --width"),
        ("missing.py", "missing.py does not exist"),
    ],
)
def test_a_mistake_is_refused_before_any_work(words, message, cli):
    cli(*words.split()).refused(message)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("key", [k for k, o in REGISTRY.options.items() if o.kind in (int, float)])
@pytest.mark.parametrize("value", ["-1", "nan"])
def test_no_number_may_be_negative_or_nan(key, value):
    from gptlab import GptlabError

    with pytest.raises(GptlabError, match=f"{key.replace('_', '-')} must be"):
        resolve([{key: value}], REGISTRY)


def test_flags_beat_the_file_which_beats_the_experiment(cli, corpus):
    toml = 'tokenizer = "byte"\r\nsize = "tiny"\r\nlayers = 1\r\nlr = 0.5\r\nbatch-size = 3\r\n'
    Path("a.toml").write_bytes(toml.encode("utf-8-sig"))
    sweep = ["--tie_embeddings=False", "--qk_norm=None", "--betas=[0.8, 0.9]", "--bias", "false"]
    cli("diary", *sweep, config="a.toml", data=corpus, lr=0.01, steps=1, out="run").ok()
    options = json.loads(Path("run/config.json").read_text(encoding="utf-8"))["options"]
    expected = {"lr": 0.01, "min_lr": 0.001, "batch_size": 3, "grad_accum": 2, "dropout": 0.1}
    expected |= {"layers": 1, "width": 128, "steps": 1, "epochs": None, "betas": [0.8, 0.9]}
    expected |= {"tie_embeddings": False, "qk_norm": None, "bias": False}
    assert {key: options[key] for key in expected} == expected


def test_a_file_with_an_unknown_key_is_refused(cli):
    Path("a.toml").write_text("layer = 3", encoding="utf-8")
    cli(config="a.toml").refused("Did you mean --layers?")


@pytest.mark.parametrize("depth", [400, 2000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ("{a=", "}"), (".a", "")])
def test_a_file_that_is_nested_too_deeply_is_refused(opening, closing, depth, cli):
    line = f"lr={opening * depth}1{closing * depth}" if closing else f"lr{opening * depth}=1"
    Path("a.toml").write_text(line, encoding="utf-8")
    cli("inspect", config="a.toml").refused("a.toml nests", "too deeply")


@pytest.mark.parametrize("rows", ["1e18", "1e30"])
@pytest.mark.parametrize("command", ["baseline", "inspect"])
def test_an_option_that_overflows_a_tensors_size_is_named(command, rows, tiny, cli):
    cli(command, **tiny, embed="bigram", bigram_rows=rows).refused("Lower --bigram-rows 1000")


@pytest.mark.parametrize("size", [2**40, 2**70])
@pytest.mark.parametrize("make", [torch.zeros, torch.randn, torch.nn.Linear, torch.nn.Embedding])
def test_so_is_a_plugin_that_does(make, size, tiny):
    plugin = gptlab.Variant("norm", "huge", lambda spec: make(size, size))
    with pytest.raises(gptlab.GptlabError, match="--norm huge needs a tensor too large"):
        gptlab.train(**tiny, norm="huge", plugins=[plugin])


def test_swapping_a_variant_drops_the_options_of_the_layer_beneath():
    config = resolve([{"ffn": "moe", "moe_experts": 4}, {"ffn": "gelu"}], REGISTRY)
    assert config.settings == resolve([], REGISTRY).settings


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            **{
                o.key: st.sampled_from(REGISTRY.names(o.slot))
                for o in REGISTRY.options.values()
                if o.slot
            },
            "lr": st.integers(1, 10**6).map(lambda n: n / 10**7),
            "betas": st.tuples(*[st.integers(0, 99).map(lambda n: n / 100)] * 2),
            "heads": st.sampled_from([1, 2, 8]),
            "bias": st.booleans(),
            "epochs": st.integers(1, 9),
            "warmup": st.sampled_from(["0", 100, "2.5%"]),
            "seed": st.integers(0, 2**59),
            "field": st.sampled_from(["none", "本文", "1"]),
        },
    )
)
def test_a_config_survives_json_and_the_command_line(given):
    config = resolve([given], REGISTRY)
    assert resolve([json.loads(json.dumps(config.settings))], REGISTRY).settings == config.settings
    typed = {
        key: format_value(value) for key, value in config.settings.items() if value is not None
    }
    assert resolve([typed], REGISTRY).settings == config.settings


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--no-bias rope", {"bias": False, "pos": "rope"}),
        ("--bias rope --betas 0.5 0.6", {"bias": True, "pos": "rope", "betas": [0.5, 0.6]}),
        ("--no-bias=false --tie-embeddings=no", {"bias": True, "tie_embeddings": False}),
        ("--experiment=rope --rope_theta 1e3", {"pos": "rope", "rope_theta": 1000}),
        ("--compile=None --qkv-bias FALSE", {"compile": False, "qkv_bias": False}),
    ],
)
def test_the_ways_to_spell_a_flag(words, expected, tiny, cli):
    cli(*words.split(), **tiny | {"steps": 1}, out="run").ok()
    assert (
        expected.items()
        <= json.loads(Path("run/config.json").read_text(encoding="utf-8"))["options"].items()
    )


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_command_has_help(command, cli):
    shown = cli(*command.split(), "--help").ok().out
    assert shown.startswith(f"usage: run-exp {command}")
    assert "--json" in shown
