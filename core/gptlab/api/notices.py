"""What a run says before it trains: about its text, its vocabulary and its folder."""

from pathlib import Path

from gptlab.api.mixing import most_repeated_text
from gptlab.config.resolve import Config
from gptlab.config.schema import STDLIB
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus
from gptlab.model.cost import Cost
from gptlab.support.console import format_bytes, format_count, note, truncate
from gptlab.support.errors import short_list
from gptlab.training.prepared import PreparedRun

_DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}
_SMALL_CHECKPOINT = 20e6
"""Bytes. Twelve hours of such checkpoints, at six an hour, fill a tenth of a free Drive."""
_TOO_MANY_EPOCHS = 20
_TOKENS_PER_VALIDATION_TOKEN = 10_000
"""A run with more training tokens than this for each one that it scores is judged too coarsely."""


def print_corpus_summary(config: Config, corpus: Corpus, show_text: bool) -> None:
    """Print the corpus's size and its warnings, and with `show_text` how it begins."""
    if config.data.data == (STDLIB,):
        note("No --data: training on this Python's standard-library source.")
    splits = [
        f"{format_count(len(s.tokens))} {name}" for name, s in corpus.splits.items() if s.tokens
    ]
    count = corpus.documents
    documents = f"{count:,} document{'s' * (count > 1)}, " if count else ""
    note(
        f"Data {corpus.fingerprint}: {documents}{', '.join(splits)} tokens, "
        f"vocabulary {corpus.vocab_size:,}."
    )
    if show_text:
        for opening in corpus.openings("train", 1):
            note(f"It begins: {truncate(' '.join(opening.split()))}")
    print_corpus_warnings(corpus)


def text_size_warnings(run: PreparedRun) -> list[str]:
    """Return warnings if the training or the validation text is far too short for the run."""
    if run.task:
        return []
    warnings, text_tokens = [], len(run.corpus.train.tokens)
    if run.tokens > _TOO_MANY_EPOCHS * text_tokens:
        warnings.append(
            f"Training on {format_count(run.tokens)} tokens repeats the text's "
            f"{format_count(text_tokens)} for {run.tokens / text_tokens:,.0f} epochs, so the model "
            "may memorise it. Give more --data, or fewer --tokens."
        )
    elif (repeated := most_repeated_text(run)).epochs > _TOO_MANY_EPOCHS:
        warnings.append(
            f"The mix repeats {repeated.name} for {repeated.epochs:,.0f} epochs, so the model may "
            "memorise it. Give it a lower weight."
        )
    scored = len(run.corpus.val.tokens)
    if scored and run.tokens > _TOKENS_PER_VALIDATION_TOKEN * scored:
        warnings.append(
            f"The validation split has only {format_count(scored)} tokens, for a run of "
            f"{format_count(run.tokens)}. --split 99/1/0 or a file named val holds out more, and "
            "--eval-tokens limits how many are scored."
        )
    return warnings


def print_corpus_warnings(corpus: Corpus) -> None:
    """Print the files that were skipped, and the notes and warnings about the text."""
    if corpus.skipped:
        note(f"Skipped {len(corpus.skipped)}: {short_list(corpus.skipped, 8)}.")
    for text in [*corpus.notes, *(f"warning: {text}" for text in corpus.warnings)]:
        note(text)


def suggest_compact_vocabulary(config: Config, corpus: Corpus, cost: Cost) -> None:
    """Print a hint if tokens that the text never uses take over a quarter of the parameters."""
    used = corpus.train.distinct_tokens
    if used is None or config.training.init_from or config.data.compact_vocab:
        return
    if vocabularies.tokenizer_name(config.data) in (*vocabularies.LEARNT, "byte"):
        return
    matrices = 1 if config.model.tie_embeddings else 2
    unused_fraction = matrices * (corpus.vocab_size - used) * config.model.width / cost.params
    if unused_fraction > 0.25:
        note(
            f"The text uses {used:,} of {corpus.vocab_size:,} tokens. --compact-vocab would "
            f"remove about {unused_fraction:.0%} of the parameters."
        )


def warn_about_google_drive(folder: Path, run: PreparedRun) -> None:
    """Warn if large checkpoints are saved on Google Drive, where replaced ones fill the quota."""
    # Emptying the old file first would spare the Trash, but could leave no checkpoint at all.
    checkpoint = 4 * run.cost.params + 8 * run.cost.trainable_params  # with AdamW's two moments
    if _DRIVE_FOLDERS & {*folder.resolve().parts} and checkpoint > _SMALL_CHECKPOINT:
        note(
            f"warning: {folder} is on Google Drive, whose Trash may keep each checkpoint that is "
            f"replaced and count it against your quota: about {format_bytes(checkpoint)} for each "
            f"--checkpoint-every {run.config.training.checkpoint_every}. Empty the Trash as the "
            "run goes, or save less often."
        )
