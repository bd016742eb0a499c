"""--sampler and --mix: what is trained on, and that it is counted."""

import random
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import gptlab
from gptlab import GptlabError, Sampler, Variant
from gptlab.api import load_run_corpus, prepare_run
from gptlab.config.resolve import resolve
from helpers import IDEAS, InterruptAt, outcome_of

LETTERS = {"lower": "abcdefgh", "upper": "ABCDEFGH", "digits": "01234567"}


@pytest.fixture
def texts(tiny):
    """Three paths with no byte in common: a folder, a zip, and a file with several documents."""
    draw = random.Random(0)

    def text(name, size):
        return "".join(draw.choices(LETTERS[name], k=size))

    Path("lower").mkdir()
    for index in range(3):
        Path(f"lower/{index}.txt").write_text(text("lower", 700 * index), encoding="utf-8")
    with zipfile.ZipFile("upper.zip", "w") as archive:
        archive.writestr("a.txt", text("upper", 1500))
    documents = "<|endoftext|>".join(text("digits", 100) for _ in range(30))
    Path("digits.txt").write_text(documents, encoding="utf-8")
    return tiny | {"data": ["lower", "upper.zip", "digits.txt"]}


def prepared(registry, **settings):
    config = resolve([settings], registry)
    return prepare_run(config, load_run_corpus(config, quietly=True))


def kinds(tokens):
    return {name for name, letters in LETTERS.items() if {*letters.encode()} & {*tokens}}


def sources(run, step):
    rows = [kinds(row) for row in run.batches.read(step, 0, 1)[0].inputs.tolist()]
    return Counter(name for (name,) in rows)


@pytest.mark.parametrize("how", [{}, {"split": "50/30/20"}, {"fold": "1/4"}, {"fold": "2/4"}])
def test_each_paths_tokens_are_known_in_every_split(how, texts, registry):
    corpus = prepared(registry, **texts | how).corpus
    for split, sizes in corpus.tokens_by_path.items():
        tokens = corpus.splits[split].tokens
        parts = np.split(tokens.read(0, len(tokens)), np.cumsum(sizes))
        expected = [{name} if size else set() for name, size in zip(LETTERS, sizes, strict=True)]
        assert [kinds(part.tolist()) for part in parts] == [*expected, set()]
        assert sum(sizes) == len(tokens)


def test_a_mix_holds_in_every_step_and_leaves_the_validation_text_alone(texts, registry):
    run = prepared(registry, **texts | {"steps": 300, "batch_size": 5}, mix="3,0,1")
    counts = [sources(run, step) for step in range(1, 301)]
    assert {each["lower"] for each in counts} == {3, 4}
    assert sum(counts, Counter()) == {"lower": 1125, "digits": 375}
    assert run.corpus.describe() == prepared(registry, **texts).corpus.describe()


def test_token_files_are_mixed_too(tiny, registry):
    for name, letter in (("a_train", "a"), ("b_train", "A"), ("val", "0")):
        np.full(500, ord(letter), "<u2").tofile(f"{name}.bin")
    given = tiny | {"data": ["a_train.bin", "val.bin", "b_train.bin"]}
    for mix in ("1:3", "1,0,3"):
        assert sources(prepared(registry, **given, mix=mix), 1) == {"lower": 1, "upper": 3}


def test_a_run_says_its_mix_and_warns_of_repetition(texts, cli, unchecked):
    flags = {key: value for key, value in texts.items() if key != "data"} | {"batch_size": 400}
    err = cli(*(f"--data={path}" for path in texts["data"]), **flags, mix="0,9,1").ok().err
    assert "upper.zip 90% (23 epochs), digits.txt 10%" in err
    assert "the validation text is from digits.txt" in err
    assert "repeats upper.zip for 23 epochs" in err


def test_a_sampler_that_changes_nothing_trains_the_same_bits(tiny, unchecked):
    given = tiny | {"steps": 50, "eval_every": 25, "stride": 11, "grad_accum": 2}
    gptlab.train(**given, out="plain")
    gptlab.train(**given, sampler="same", plugins=[Variant("sampler", "same", Sampler)], out="same")
    assert outcome_of("same") == outcome_of("plain")


def test_short_sequences_are_cut_from_the_baselines_own(tiny, ideas):
    given = tiny | {"steps": 10}
    ramp, plain = prepared(ideas, **given, sampler="length-ramp"), prepared(ideas, **given)
    for step, length in ((1, 4), (3, 8), (9, 16)):
        batch = ramp.batches.read(step, 0, 1)[0]
        assert batch.targets.shape[1] == length
        assert torch.equal(batch.targets.view(4, 16), plain.batches.read(step, 0, 1)[0].targets)


def test_annealing_ends_on_the_last_path(texts, ideas):
    run = prepared(ideas, **texts | {"steps": 10}, sampler="anneal", mix="1,1,0")
    assert [sources(run, step)["digits"] for step in range(1, 11)] == [0] * 8 + [4] * 2


@pytest.mark.parametrize("sampler", ["batch-ramp", "length-ramp"])
def test_tokens_and_flops_are_those_that_the_model_was_given(sampler, tiny, unchecked):
    shapes = []

    class Records(gptlab.Modifier):
        def on_output(self, y, x, context):
            shapes.extend([x.shape] * self.training)
            return y

    given = tiny | {"steps": None, "tokens": 3000, "embed": "records", "log_every": 1}
    run = gptlab.train(
        **given, sampler=sampler, plugins=[*IDEAS, Variant("embed", "records", Records)]
    )
    shapes = shapes[-run.summary["steps"] :]  # one micro-batch each, after the checks' passes
    tokens = np.cumsum([count * length for count, length in shapes])
    dense = 6 * (2 * 12 * 32 * 32 + 32 * 257)
    flops = np.cumsum([n * length * (dense + 2 * 12 * length * 32) for n, length in shapes])
    assert len(set(shapes)) > 2
    assert [(row["tokens"], row["flops"]) for row in run.metrics] == [
        *zip(tokens, flops, strict=True)
    ]
    assert 3000 <= run.summary["tokens"] == tokens[-1] < 3000 + 2 * 64
    for per_token in (run.summary["flops_per_token"], run.record.cost.flops_per_token):
        assert per_token == round(flops[-1] / tokens[-1])


def test_ranks_share_out_the_same_sequences(texts, ideas):
    run = prepared(ideas, **texts, sampler="batch-ramp", mix="1,1,1")
    for step in (1, 6):
        whole, count = run.batches.read(step, 0, 1)
        parts = [run.batches.read(step, rank, 3) for rank in range(3)]
        rows = [row for batch, targets in parts if targets for row in batch.inputs.tolist()]
        assert sorted(rows) == sorted(whole.inputs.tolist())
        assert {targets for _, targets in parts} - {0} == {count}


def test_a_mixed_run_resumes_only_with_its_paths_apart(texts, unchecked):
    given = texts | {"data": ["lower/1.txt", "lower/2.txt"], "mix": "3,1"}
    gptlab.train(**given, out="whole")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**given, out="run", plugins=[InterruptAt(2)])
    Path("lower/0.txt").unlink()
    with pytest.raises(GptlabError, match="--data"):
        gptlab.resume("run", data="lower")
    gptlab.resume("run")
    assert outcome_of("run") == outcome_of("whole")


class CountsItsCalls(Sampler):
    calls = 0

    def starts(self, step):
        self.calls += 1
        return [self.calls] * self.spec.sequences


class DrawsUnseeded(Sampler):
    def sequences(self, step):
        return super().sequences(step)[:, torch.randperm(self.spec.context + 1)]


class TrainsOnMore(Sampler):
    def sequences(self, step):
        return super().sequences(step).repeat(2, 1)


class TooLong(Sampler):
    def shape(self, step):
        return 2, 2 * self.spec.context


class Fractional(Sampler):
    def shape(self, step):
        return self.spec.sequences / 2, self.spec.context


class PastTheEnd(Sampler):
    def starts(self, step):
        return [self.spec.texts[-1].stop - self.spec.context] * self.spec.sequences


class NewToken(Sampler):
    def sequences(self, step):
        return super().sequences(step).fill_(self.spec.vocab_size)


class Negative(Sampler):
    def mix(self, step):
        return [-1] * len(self.spec.texts)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (CountsItsCalls, "Keep no state"),
        (DrawsUnseeded, "spec.generator"),
        (TrainsOnMore, "counted from `shape`"),
        (TooLong, "at most --context"),
        (Fractional, "two whole numbers"),
        (PastTheEnd, "the training split has"),
        (NewToken, "spec.vocab_size is"),
        (Negative, "none negative"),
        (lambda spec: None, "must build a Sampler"),
    ],
)
def test_a_careless_sampler_is_refused_before_a_folder_is_made(sampler, message, tiny):
    variant = Variant("sampler", "careless", sampler)
    with pytest.raises(GptlabError, match=message):
        gptlab.train(**tiny, sampler="careless", plugins=[variant], out="run")
    assert not Path("run").exists()
    assert message in gptlab.check(variant)[0].message


def test_a_mix_that_the_sampler_ignores_is_refused(texts):
    class Ordered(Sampler):
        def starts(self, step):
            return [step] * self.spec.sequences

    with pytest.raises(GptlabError, match="ignores --mix"):
        gptlab.train(
            **texts, mix="1,2,3", sampler="own", plugins=[Variant("sampler", "own", Ordered)]
        )


def test_check_takes_a_mix_for_a_sampler_of_three_texts(cli):
    source = next(file for file in IDEAS if file.stem == "anneal").read_text(encoding="utf-8")
    Path("three.py").write_text(source.replace("(len(self.spec.texts) - 1)", "2"), encoding="utf-8")
    assert cli("check", "three.py").code == 1
    assert "2 of 2" in cli("check", "three.py", mix="1,1,1").ok().out


def test_a_sampler_with_a_misspelt_method_fails_the_effect_check():
    misspelt = type("Misspelt", (Sampler,), {"shapes": lambda self, step: (1, 1)})
    findings = gptlab.check(Variant("sampler", "misspelt", misspelt))
    assert [(f.check, f.status) for f in findings] == [("reload", "passed"), ("effect", "failed")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mix": "3,1"}, "2 weights, but --data has 3 paths"),
        ({"mix": "0,0,0"}, "above 0"),
        ({"mix": "1,-1,1"}, "at least 0"),
        ({"mix": "1,1,1", "split": "50/50"}, "digits.txt a weight, but none of its text"),
        ({"mix": "1,1,1", "context": 1600}, "Text 2 of the mix has 1501 tokens"),
    ],
)
def test_a_mix_that_cannot_be_made_is_refused(settings, message, texts):
    with pytest.raises(GptlabError, match=message):
        gptlab.train(**texts | settings)


def test_minutes_become_tokens_under_a_sampler(tiny, unchecked):
    given = tiny | {"steps": None, "minutes": 0.02, "eval_every": None}
    run = gptlab.train(**given, sampler="batch-ramp", plugins=IDEAS)
    assert run.settings["tokens"] <= run.summary["tokens"] < run.settings["tokens"] + 128
