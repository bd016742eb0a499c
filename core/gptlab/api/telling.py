"""What a run says of its text and its folder before it trains."""

from pathlib import Path

from gptlab.config.options import flag, format_value
from gptlab.config.resolve import Config
from gptlab.config.schema import STDLIB
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus
from gptlab.model.cost import Cost
from gptlab.storage.folder import RunRecord
from gptlab.support.console import format_bytes, format_count, note, truncate
from gptlab.support.errors import short_list
from gptlab.training.progress import PreparedRun

_RECIPE = ("optimizer", "schedule", "lr", "batch_size")
_DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}
_SMALL_CHECKPOINT = 20e6
"""Twelve hours of these, at six an hour, are a tenth of a free Drive."""


def print_corpus_summary(config: Config, corpus: Corpus) -> None:
    if config.data.data == (STDLIB,):
        note("No --data: training on this Python's standard-library source.")
    splits = [
        f"{format_count(len(s.tokens))} {name}" for name, s in corpus.splits.items() if s.tokens
    ]
    documents = f"{number:,} document{'s' * (number > 1)}, " if (number := corpus.documents) else ""
    note(
        f"Data {corpus.fingerprint}: {documents}{', '.join(splits)} tokens, "
        f"vocabulary {corpus.vocab_size:,}."
    )
    # A study's run writes to its log, which is kept and passed on.
    for opening in () if config.labels.study else corpus.openings("train", 1):
        note(f"It begins: {truncate(' '.join(opening.split()))}")
    print_corpus_warnings(corpus)


def print_corpus_warnings(corpus: Corpus) -> None:
    if corpus.skipped:
        note(f"Skipped {len(corpus.skipped)}: {short_list(corpus.skipped, 8)}.")
    for text in [*corpus.notes, *(f"warning: {text}" for text in corpus.warnings)]:
        note(text)


def suggest_compact_vocabulary(config: Config, corpus: Corpus, cost: Cost) -> None:
    used = corpus.train.distinct_tokens
    if used is None or config.training.init_from or config.data.compact_vocab:
        return
    if vocabularies.tokenizer_name(config.data) in (*vocabularies.LEARNT, "byte"):
        return
    tables = 1 if config.model.tie_embeddings else 2
    share = tables * (corpus.vocab_size - used) * config.model.width / cost.params
    if share > 0.25:
        note(
            f"The text uses {used:,} of {corpus.vocab_size:,} tokens. --compact-vocab would "
            f"remove about {share:.0%} of the parameters."
        )


def compare_with_start(run: PreparedRun, start: RunRecord) -> None:
    """Where a run --init-from another is less of a continuation than it may seem."""
    settings = run.config.settings
    if run.corpus.fingerprint == start.data.fingerprint:
        if 2 * run.sampler.steps < start.steps:
            note(
                f"warning: The rate warms up again, and {run.sampler.steps:,} steps may not win "
                f"back what that costs a run of {start.steps:,}. Give it as many."
            )
    elif recipe := [key for key in _RECIPE if start.options.get(key) not in (None, settings[key])]:
        then, now = (
            " ".join(f"{flag(key)} {format_value(each[key])}" for key in recipe)
            for each in (start.options, settings)
        )
        note(f"On other text only the model is inherited: this run has {now}, not {then}.")


def warn_about_google_drive(folder: Path, run: PreparedRun) -> None:
    """Emptying the old file first would spare the Trash, but could leave no checkpoint at all."""
    checkpoint = 12 * run.cost.params  # the weights, and AdamW's two moments
    if _DRIVE_FOLDERS & {*folder.resolve().parts} and checkpoint > _SMALL_CHECKPOINT:
        note(
            f"warning: {folder} is on Google Drive, whose Trash may keep each checkpoint that is "
            f"replaced and count it against your quota: about {format_bytes(checkpoint)} for each "
            f"--checkpoint-every {run.config.training.checkpoint_every}. Empty the Trash as the "
            "run goes, or save less often."
        )
