"""Exporting runs to transformers, and loading its models."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer

import gptlab
from gptlab.data import vocabularies
from gptlab_experiments.export.tokenizer import tokenizer_json
from helpers import EXAMPLES, prose
from helpers.models import LLAMA, MIXTRAL

UNSEEN = "It's 1234567 o'clock…  \n\n\t猫が犬と🐈 नमस्ते café \n<|endoftext|> the  end  "


@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        ({"tokenizer": "bpe"}, "GPT2"),
        ({"bias": False, "tie_embeddings": False, "tokenizer": "char"}, "GPT2"),
        ({"qkv_bias": False, "vocab_size": 300, "ffn_width": 40, "norm_eps": 0.01}, "GPT2"),
        ({"loss": "zloss+mtp", "init": "zero-out"}, "GPT2"),
        (LLAMA | {"attn": "gqa", "rope_theta": 77, "qkv_bias": False, "tokenizer": "bpe"}, "Llama"),
        (LLAMA | {"bias": False, "tie_embeddings": False, "norm_eps": 0.01}, "Llama"),
        (LLAMA | {"bias": False, "qkv_bias": True, "ffn_width": 50}, "Llama"),
        (MIXTRAL | {"attn": "gqa", "moe_experts": 4, "tokenizer": "bpe"}, "Mixtral"),
        (MIXTRAL | {"moe_top_k": 3}, "Mixtral"),
    ],
)
def test_an_export_gives_our_logits_and_ids(settings, architecture, tiny, cli, unchecked):
    ours = gptlab.train(**tiny | settings, lr=0.05, out="run").load()
    cli("export", "run", "out").ok()
    model, problems = hf.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert type(model).__name__.startswith(architecture)
    assert not any(problems.values())
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    for text in (prose(99), UNSEEN):
        assert tokenizer(text).input_ids == ours.encode(text)
        assert tokenizer.decode(ours.encode(text)) == text
    ids = ours.encode(prose(30))[:16]
    torch.testing.assert_close(
        model(torch.tensor([ids])).logits[0], ours.logits(ids), atol=1e-4, rtol=0
    )
    cli("export", "run", "out").refused("not empty")
    back = gptlab.load("out")
    assert back.encode(UNSEEN) == ours.encode(UNSEEN)
    torch.testing.assert_close(back.logits(ids), ours.logits(ids))


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, LLAMA, MIXTRAL], ids=["GPT2", "Llama", "Mixtral"])
def test_an_export_generates_in_transformers_pipeline(settings, tiny, cli, unchecked):
    ours = gptlab.train(**tiny | settings, lr=0.05, out="run").load()
    cli("export", "run", "out").ok()
    pipeline = hf.pipeline("text-generation", "out", device="cpu")
    for prompt in ("the", "the cat sat on "):  # the second leaves one position
        (result,) = pipeline(prompt, eos_token_id=None)  # so that it cannot stop early
        assert result["generated_text"].startswith(prompt)
        assert len(result["generated_text"]) > len(prompt)
    (greedy,) = pipeline("the", do_sample=False, max_new_tokens=5)
    assert greedy["generated_text"] == ours.sample("the", temperature=0, max_tokens=5)


def test_published_and_compact_vocabularies_export_their_ids(gpt2_tokenizer):
    compact = vocabularies.compact(
        gpt2_tokenizer, gpt2_tokenizer.encode(prose(99) + " o'clock 1234")
    )
    for ours in (gpt2_tokenizer, compact):
        theirs = Tokenizer.from_str(json.dumps(tokenizer_json(ours)))
        assert theirs.encode(UNSEEN + prose(50)).ids == ours.encode(UNSEEN + prose(50))


@pytest.mark.parametrize(
    ("settings", "mismatch"),
    [
        ({"pos": "alibi"}, "--pos alibi"),
        ({"norm": "rmsnorm"}, "--norm rmsnorm"),
        ({"block": "postnorm"}, "--block postnorm"),
        ({"lm_head": "softcap"}, "--lm-head softcap"),
        ({"embed": "normed"}, "--embed normed"),
        ({"stack": "looped"}, "--stack looped"),
        ({"init": "mup"}, "--init mup"),
        (LLAMA | {"attn": "gqa+window"}, "--attn gqa+window"),
        (LLAMA | {"ffn": "swiglu@0"}, "--ffn swiglu@0"),
        (LLAMA | {"qk_norm": "rmsnorm"}, "--qk-norm rmsnorm"),
        (MIXTRAL | {"bias": True}, "--bias true"),
        (MIXTRAL | {"moe_ffn": "gelu"}, "--moe-ffn gelu"),
        (MIXTRAL | {"moe_top_k": 1}, "--moe-top-k 1"),
    ],
)
@pytest.mark.long
def test_any_other_combination_names_the_mismatch(settings, mismatch, tiny, cli, unchecked):
    gptlab.train(**tiny | settings, out="run")
    cli("export", "run", "out").refused(mismatch)
    assert not Path("out").exists()


def test_fine_tuning_starts_from_a_runs_weights_shape_and_tokenizer(tiny, cli, corpus):
    first = gptlab.train(**tiny | {"tokenizer": "bpe", "steps": 30, "eval_every": 30}, attn="gqa")
    no_learning = {"init_from": first.folder, "data": corpus, "steps": 1, "lr": 1e-9, "json": True}
    expected = pytest.approx(first.summary["val_loss"], abs=1e-5)
    assert cli(**no_learning).ok().json["val_loss"] == expected
    gated = cli(**no_learning, plugin=EXAMPLES / "gated.py", attn="gated", gated_inner="gqa").ok()
    assert gated.json["val_loss"] == expected
    assert "newly initialised: attn.0.gate.weight" in gated.err
    assert (
        cli("shakespeare", **no_learning, context=8).ok().json["params"]
        == first.summary["params"] - 8 * 32
    )
    cli("study", "baseline", "placebo", **no_learning).refused("placebo needs")
    cli(**no_learning, width=64).refused("--width 64 conflicts")
    cli(**no_learning, tokenizer="char").refused("--tokenizer char conflicts")
    cli(**no_learning, context=32).refused("at most its --context")


def test_fine_tuning_a_folder_that_transformers_saved(cli, corpus):
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 257}
    theirs = hf.GPT2LMHeadModel(hf.GPT2Config(**shape, initializer_range=0.2)).eval()
    theirs.save_pretrained("theirs", max_shard_size="10KB")
    cli(init_from="theirs", data=corpus, tokenizer="byte", steps=1, lr=1e-9, out="run").ok()
    expected = theirs(torch.arange(8)[None]).logits[0]
    torch.testing.assert_close(gptlab.load("run").logits(range(8)), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_real_gpt2_matches_transformers(cli, corpus):
    name = "openai-community/gpt2"
    try:
        theirs, tokenizer = (
            hf.GPT2LMHeadModel.from_pretrained(name),
            hf.AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ours, prompt = gptlab.load(f"hf:{name}", device="cpu"), "The meaning of life is"
    ids = tokenizer(UNSEEN + prompt, return_tensors="pt").input_ids
    assert ours.encode(UNSEEN + prompt) == ids[0].tolist()
    torch.testing.assert_close(
        ours.logits(ids[0].tolist()), theirs(ids).logits[0], atol=1e-3, rtol=0
    )
    greedy = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)
    sampled = cli("sample", f"hf:{name}", prompt=prompt, temperature=0, max_tokens=30, json=True)
    assert sampled.json["text"] == tokenizer.decode(greedy[0])

    given = {"data": corpus, "context": 64, "json": True}
    tuned = cli(init_from=f"hf:{name}", steps=5, eval_every=5, **given).ok().json
    assert tuned["val_loss"] < cli("eval", f"hf:{name}", **given).json["loss"]


def test_an_export_that_was_killed_at_any_file_does_not_block_the_next(tiny, cli, monkeypatch):
    def contents(folder):
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def copy_and_sync(descriptor):
        """Copy the folder as a kill at this moment would leave it."""
        killed.append(shutil.copytree("whole", f"killed-{len(killed)}"))

    run = gptlab.train(**tiny).folder
    killed = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_and_sync)
        cli("export", run, "whole").ok()
    assert len(killed) == len(contents("whole")) == 5
    Path(killed[-1], "notes.txt").write_text("mine", encoding="utf-8")
    cli("export", run, killed.pop()).refused("not empty")
    for folder in killed:
        cli("export", run, folder).ok()
        assert contents(folder) == contents("whole")
