"""Reading a Llama or a Mixtral that transformers saved, with its tokenizer."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from tokenizers import normalizers, pre_tokenizers

import gptlab
from gptlab.ingest import hub
from helpers import prose

SHAPE = {
    "hidden_size": 24,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "vocab_size": 400,
}
TEXT = (
    "It's 1234567 o'clock…  \n\n\t猫が犬と🐈 नमस्ते cafe\u0301 Привет مرحبا x  42 ½² \x04 "
    "<|im_start|>user\n3.14</s> the  end  "
)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLIT = pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|."), "isolated")
LETTERS = pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated")
ONLY_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
PIPELINES = {
    "gpt2": {},
    "digits": {"steps": [pre_tokenizers.Digits(individual_digits=True), BYTES], "alphabet": []},
    "llama3": {"steps": [SPLIT, ONLY_BYTES], "ignore_merges": True},
    "two splits": {"steps": [pre_tokenizers.Punctuation(), SPLIT, ONLY_BYTES]},
    "gaps": {"steps": [LETTERS, ONLY_BYTES], "ignore_merges": True},
    "nfc": {"normalizer": normalizers.NFC()},
}


def save_tokenizer(steps=(BYTES,), alphabet=None, normalizer=None, **bpe):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**bpe))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps])
    tokenizer.normalizer, tokenizer.decoder = normalizer, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=390,
        special_tokens=["</s>", "<|im_start|>"],
        initial_alphabet=BYTES.alphabet() if alphabet is None else alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(300), "1234 42 42 x  y  z"], trainer)
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained("m")
    return tokenizer


def save_model(kind="Llama", dtype=torch.float32, **config):
    """Save a model whose gains, biases and attention are far from their initial values."""
    torch.manual_seed(0)
    config = getattr(hf, f"{kind}Config")(**SHAPE | config)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    model.to(dtype).save_pretrained("m", max_shard_size="30KB")
    return hf.AutoModelForCausalLM.from_pretrained("m", dtype=torch.float32)


def edit_config(**changes):
    path = Path("m/config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}, "rms_norm_eps": 0.05},
        {"tie_word_embeddings": True, "num_key_value_heads": 6, "dtype": torch.bfloat16},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"kind": "Mixtral", "num_local_experts": 4, "num_experts_per_tok": 3},
    ],
    ids=str,
)
def test_its_logits_are_transformers(config):
    theirs, ids = save_model(**config), list(range(5, 37))
    assert Path("m/model.safetensors.index.json").exists()
    expected = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(gptlab.load("m").logits(ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_ids_are_its_own_tokenizers_and_stay_so_through_a_run_and_an_export(
    pipeline, cli, corpus, unchecked
):
    save_model()
    text = TEXT + prose(99, seed=1)
    expected = save_tokenizer(**PIPELINES[pipeline]).encode(text).ids
    source = gptlab.load("m")
    assert source.encode(text) == expected
    assert source.encode("<|endoftext|>") == source.encode("</s>") == [0]
    run = gptlab.train(init_from="m", data=corpus, steps=1, lr=1e-9, eval_tokens=32, out="run")
    cli("export", "run", "out").ok()
    exported = hf.AutoTokenizer.from_pretrained("out")
    assert run.load().encode(text) == gptlab.load("out").encode(text) == expected
    assert (exported.encode(text), exported.eos_token) == (expected, "</s>")
    torch.testing.assert_close(gptlab.load("out").logits(range(9)), source.logits(range(9)))


def test_a_gpt2s_token_that_no_merge_makes_is_not_used():
    hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=400, n_embd=24, n_layer=1)).save_pretrained("m")
    save_tokenizer()
    path = Path("m/tokenizer.json")
    stored = json.loads(path.read_bytes())
    stored["model"]["vocab"]["qzq"] = 399
    path.write_text(json.dumps(stored), encoding="utf-8")
    expected = tokenizers.Tokenizer.from_file(str(path)).encode("qzq").ids
    assert gptlab.load("m").encode("qzq") == expected != [399]


def test_sample_eval_and_inspect_take_it(cli):
    theirs, tokenizer = save_model(), save_tokenizer()
    ids = torch.tensor([tokenizer.encode("</s>the cat sat on the mat").ids])
    Path("a.txt").write_text("the cat sat on the mat", encoding="utf-8")
    score = cli("eval", "m", data="a.txt", json=True).ok().json
    assert score["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)
    assert score["bytes"] == 22
    assert cli("sample", "m", prompt="the cat", max_tokens=3).ok().out.startswith("the cat")
    assert cli("inspect", "m", json=True).ok().json["params"] == theirs.num_parameters()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "scaled RoPE (rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "scaled RoPE (rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"head_dim": 8}, "head_dim = 8"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen2"}, "model_type = 'qwen2'"),
        ({"model_type": "mixtral", "sliding_window": 8}, "sliding_window = 8"),
        ({"model_type": "mixtral", "num_experts_per_tok": 1}, "num_experts_per_tok = 1"),
        ({"num_key_value_heads": 4}, "not divisible"),
        ({"tokenizer": "metaspace"}, "SentencePiece-style"),
        ({"tokenizer": "lowercase"}, "sets normalizer"),
        ({"tokenizer": "prefix"}, "sets add_prefix_space"),
    ],
    ids=str,
)
def test_what_cannot_be_represented_is_named_before_any_weight_is_fetched(
    changes, named, cli, monkeypatch
):
    def model_file(name, file):
        assert "safetensors" not in file
        return Path("m", file) if Path("m", file).exists() else None

    hf.LlamaConfig(**SHAPE).save_pretrained("m")
    edit_config(**changes)
    options = {
        "metaspace": {"steps": [pre_tokenizers.Metaspace()]},
        "prefix": {"steps": [pre_tokenizers.ByteLevel(add_prefix_space=True)]},
        "lowercase": {"normalizer": normalizers.Lowercase()},
    }
    save_tokenizer(**options.get(changes.get("tokenizer"), {}))
    monkeypatch.setattr(hub, "model_file", model_file)
    cli("sample", "hf:some/model").refused(named)
    cli(init_from="hf:some/model").refused(named)


def test_whole_numbers_may_be_written_with_a_point(cli):
    save_model()
    save_tokenizer()
    Path("a.txt").write_text(prose(30), encoding="utf-8")
    clean = cli("eval", "m", data="a.txt", json=True).ok().json
    edit_config(**json.loads(Path("m/config.json").read_bytes(), parse_int=float))
    assert cli("eval", "m", data="a.txt", json=True).ok().json == clean


def test_weights_that_are_missing_or_of_another_shape_are_named(cli):
    save_model()
    save_tokenizer()
    edit_config(num_hidden_layers=3)
    cli("sample", "m").refused("lacks the weights layers.2.")
    edit_config(num_hidden_layers=2, intermediate_size=48)
    cli("sample", "m").refused("does not fit", "ffn.gate.weight")


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [("gpt2", "hf:openai-community/gpt2."), ("Owner/Llama-3.1", "hf:Owner/Llama-3.1.")],
)
def test_a_name_on_the_hub_without_its_prefix_suggests_it(typed, suggested, cli):
    cli(init_from=typed).refused(suggested)
    cli("sample", typed).refused(suggested)
    for typo in ("runs/typo", "typo"):
        assert "hf:" not in cli("sample", typo).refused("not a run folder").err


@pytest.mark.long
def test_the_real_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        theirs = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        # Not AutoTokenizer, which from version 5 leaves out this file's splitting of digits.
        tokenizer = tokenizers.Tokenizer.from_file(hf.utils.cached_file(name, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ours, text = gptlab.load(f"hf:{name}", device="cpu"), f"{TEXT}<|endoftext|>{prose(99)}"
    ids = tokenizer.encode(text).ids
    assert ours.encode(text) == ids
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(ours.logits(ids), expected, atol=1e-3, rtol=0)
