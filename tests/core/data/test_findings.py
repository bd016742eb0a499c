"""What is reported about a text: how it begins, overlap between its splits, and base64."""

import base64
import random
from pathlib import Path

import pytest

from gptlab.data import text as text_module
from helpers import prose
from helpers.corpora import documents_of, load, text_of, write

MARK = "<|endoftext|>"


def test_inspect_shows_each_split_and_a_run_shows_one_excerpt_in_the_terminal_alone(tiny, cli):
    entries = [
        f"Day {day} [b]\x1b[2J\nsecond\n\nthird\nfourth {prose(9, day)}" for day in range(50)
    ]
    tiny |= {"data": write({"a.txt": MARK.join(entries)}), "split": "60/20/20"}
    excerpts = cli("inspect", **tiny, json=True).json["excerpts"]
    assert [len(documents) for documents in excerpts.values()] == [3, 3, 3]
    assert excerpts["train"][0] == ["Day 0 [b]\x1b[2J", "second", "third"]
    stdout = cli("inspect", **tiny).out
    assert "Day 40 [b]\ufffd[2J" in stdout.partition("How some test documents begin")[2]
    outcome = cli(**tiny, out="run").ok()
    assert "50 documents" in outcome.err
    assert "It begins: Day 0 [b]\ufffd[2J second third" in outcome.err
    assert not any(b"Day 0" in path.read_bytes() for path in Path("run").iterdir())


@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_overlap_is_the_fraction_of_validation_that_was_copied(fraction, monkeypatch):
    monkeypatch.setattr(text_module, "CHUNK_SIZE", 997)  # so that copies span chunks
    train = prose(9000, 1)
    fresh = prose(4000, 2)
    copied = int(fraction * 10_000)
    val = train[777 : 777 + copied] + fresh[: 10_000 - copied]
    corpus = load(write({"train.txt": train, "val.txt": val}), split=None)
    assert corpus.overlap == pytest.approx(fraction, abs=0.015)
    assert len(corpus.warnings) == (1 if fraction else 0)
    assert all(f"{corpus.overlap:.0%} of the validation" in w for w in corpus.warnings)
    assert "--dedupe" not in "".join(corpus.warnings)  # which would not help here


def test_short_documents_in_another_order_are_copies_and_dedupe_drops_them():
    notes = [f"Note {number} is short." for number in range(100, 400)]
    again = random.Random(0).sample(notes, 100)
    folder = write({"a.txt": MARK.join(notes + again), "b.txt": "Note 100\nis short.\n"})
    corpus = load(folder, split="80/20")
    assert corpus.overlap > 0.95
    assert "--dedupe drops the documents that are whole copies (101)" in corpus.warnings[0]
    deduplicated = load(folder, split="80/20", dedupe=True)
    assert documents_of(deduplicated) + documents_of(deduplicated, "val") == notes
    assert (deduplicated.overlap, deduplicated.warnings) == (0, [])
    assert deduplicated.notes == ["--dedupe dropped 101 repeated documents."]


@pytest.mark.parametrize(
    ("repeats", "other", "outcome"),
    [("test", "val", "is empty"), ("val", "test", "is cut from the training text")],
)
def test_a_split_that_dedupe_empties_is_said_to_be_repeats(repeats, other, outcome):
    files = {
        "train.txt": prose(99),
        f"{other}.txt": "New.",
        f"{repeats}.txt": prose(99) + "\n" * 999,
    }
    corpus = load(write(files), split=None, dedupe=True)
    assert corpus.skipped == [f"{repeats}.txt (only repeated documents)"]
    assert corpus.notes[0] == f"Split by the files' names: {other} is {other}.txt."
    (warning,) = corpus.warnings
    assert f"Every document of {repeats}.txt repeats an earlier one" in warning
    assert f"the {repeats} split {outcome}" in warning
    assert bool(corpus.splits[repeats].tokens) == (repeats == "val")


def test_asking_for_a_split_that_dedupe_empties_is_refused_for_that_reason(tiny, cli):
    tiny["data"] = write({"train.txt": prose(99), "val.txt": "New.", "test.txt": "New."})
    cli(**tiny, split="80/10/10", dedupe=True).refused("a test split, but after --dedupe it has no")


@pytest.mark.long
def test_the_overlap_is_a_caveat_on_every_verdict(tiny, cli, trained):
    tiny["data"] = write({"a.txt": prose(900), "copy of a.txt": prose(900)})
    caveat = "100% of the validation text is in the training text too"
    assert caveat in cli("study", "baseline", "rope", **tiny, seeds=2, out="study").ok().out
    assert caveat in cli("compare", *Path("study/runs").iterdir()).ok().out
    assert caveat in Path("study/report.html").read_text(encoding="utf-8")
    assert caveat not in cli("study", "baseline", "rope", **tiny, seeds=2, dedupe=True).ok().out


NOISE = random.Random(0).randbytes(3000)


@pytest.mark.parametrize(
    "junk",
    [
        f"![](data:image/png;base64,{base64.b64encode(NOISE).decode()})",
        base64.encodebytes(NOISE).decode(),
        base64.urlsafe_b64encode(NOISE).decode(),
        NOISE.hex(),
        " ".join(f"{byte / 7:.4f}" for byte in NOISE[:600]),
    ],
    ids=["picture", "wrapped", "url-safe", "hex", "numbers"],
)
def test_text_that_is_not_language_is_named(junk):
    corpus = load(write({"1.md": prose(500), "2.md": f"See:\n{junk}\n", "3.md": prose(500, 1)}))
    (warning,) = corpus.warnings
    assert "It is in 2.md." in warning
    assert int(warning.partition("%")[0]) == pytest.approx(
        100 * len(junk) / corpus.train.bytes, 0.1
    )


@pytest.mark.parametrize(
    "text",
    [
        "吾輩は猫である名前はまだ無い",
        "ภาษาไทยไม่มีช่องว่าง",
        "emma\nolivia\n",
        "-" * 79 + "\n",
        "x = a[1]\n",
    ],
)
def test_language_without_spaces_is_still_language(text):
    assert not load(write({"a.txt": text * 200})).warnings


@pytest.mark.parametrize("separator", ["", MARK])
def test_folds_validate_on_each_part_once_and_never_train_on_it(separator):
    parts = [f"猫{number}。" for number in range(100, 203)]
    folder = write({"a.txt": separator.join(parts)})
    folds = [load(folder, split="80/10/10", fold=f"{index}/4") for index in (1, 2, 3, 4)]
    vals = [text_of(fold, "val") for fold in folds]
    (test,) = {text_of(fold, "test") for fold in folds}
    assert separator.join([*vals, test]) == separator.join(parts)
    assert max(map(len, vals)) < 1.1 * min(map(len, vals))
    for index, fold in enumerate(folds):
        sides = separator.join(vals[:index]), separator.join(vals[index + 1 :])
        assert text_of(fold) == MARK.join(filter(None, sides))
