"""The notes and warnings that are printed about a corpus.

They are kept apart from the code in the token cache's key, so that rewording one costs nothing.
"""

from collections.abc import Iterator

from gptlab.config.schema import DataConfig
from gptlab.data.findings import Findings
from gptlab.ingest.select_files import FileSelection
from gptlab.support.errors import short_list

MUCH_OVERLAP = 0.1
"""A warning is given if this fraction of a held-out split is also in the training split."""
_MUCH_JUNK = 0.1
"""A warning is given if this fraction of the text, or of the validation split, is not language."""


def skipped_files(selection: FileSelection, findings: Findings) -> list[str]:
    """Return the names of the files that were not read, or that gave no text."""
    names = [source.name for source in selection.sources]
    empty = [f"{names[index]} (no text)" for index in findings.empty_files]
    repeated = [f"{names[index]} (only repeated documents)" for index in findings.repeated_files]
    return [*selection.skipped, *empty, *repeated]


def corpus_notes(selection: FileSelection, findings: Findings, config: DataConfig) -> list[str]:
    """Return the lines that report how a corpus was split, and what was dropped from it."""
    notes = list(_describe_named_splits(selection, findings, config))
    if findings.records_without_text:
        notes.append(
            f"Skipped {_format_plural(findings.records_without_text, 'record')} with no text."
        )
    if config.dedupe:
        duplicates = _format_plural(findings.duplicate_documents, "repeated document")
        notes.append(f"--dedupe dropped {duplicates}.")
    return notes


def corpus_warnings(selection: FileSelection, findings: Findings, config: DataConfig) -> list[str]:
    """Return the warnings about skipped or empty files, overlapping splits, and base64."""
    warnings = list(selection.warnings)
    if not config.max_documents:  # which leaves the later files unread
        warnings += _empty_file_warnings(selection, findings)
    warnings += _emptied_split_warnings(selection, findings, config)
    warnings += _overlap_warnings(findings, config.dedupe)
    warnings += _junk_warnings(selection, findings)
    return warnings


def _format_plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 record" or "2,000 records"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _held_out_files(selection: FileSelection, config: DataConfig) -> dict[str, list[int]]:
    """Return the indices of the files that each held-out split has by their names."""
    fractions = config.split_fractions()
    if fractions and fractions[0] == 1:
        return {}
    return {
        split: [index for index, source in enumerate(selection.sources) if source.split == split]
        # Under --fold, the validation files join the training text.
        for split in (["test"] if config.fold else ["val", "test"])
    }


def _emptied_split_warnings(
    selection: FileSelection, findings: Findings, config: DataConfig
) -> Iterator[str]:
    """Yield a warning for each held-out split whose files --dedupe has left with no document."""
    unused = {*findings.empty_files, *findings.repeated_files}
    for split, files in _held_out_files(selection, config).items():
        repeated = sorted({*files} & {*findings.repeated_files})
        if repeated and unused.issuperset(files):
            names = short_list((selection.sources[index].name for index in repeated), 3)
            outcome = "is cut from the training text instead" if split == "val" else "is empty"
            yield (
                f"Every document of {names} repeats an earlier one, so --dedupe dropped them all, "
                f"and the {split} split {outcome}. Give it text of its own."
            )


def _describe_named_splits(
    selection: FileSelection, findings: Findings, config: DataConfig
) -> Iterator[str]:
    """Yield a note that lists the held-out files, if the files' names decided the splits."""
    unused = {*findings.empty_files, *findings.repeated_files}
    parts = []
    for split, files in _held_out_files(selection, config).items():
        names = [selection.sources[index].name for index in files if index not in unused]
        if names:
            parts.append(f"{split} is {short_list(names, 3)}")
    if parts:
        instead = f", not by --split {config.split}" if config.split else ""
        yield f"Split by the files' names{instead}: {'; '.join(parts)}."


def _empty_file_warnings(selection: FileSelection, findings: Findings) -> Iterator[str]:
    """Yield a warning if the files that gave no text make up most of the corpus's bytes."""
    empty = [selection.sources[index] for index in findings.empty_files]
    empty_bytes = sum(source.size or 0 for source in empty)
    total_bytes = sum(source.size or 0 for source in selection.sources)
    if 2 * empty_bytes > total_bytes:
        yield f"Most of --data gave no text: {short_list(source.name for source in empty)}."


def _overlap_warnings(findings: Findings, is_deduplicated: bool) -> Iterator[str]:
    """Yield a warning for each held-out split of which much is also in the training split."""
    remedy = "Remove the repeated passages from the files, or keep one version of each."
    if findings.duplicate_documents and not is_deduplicated:
        remedy = (
            "--dedupe drops the documents that are whole copies "
            f"({findings.duplicate_documents:,}). Other repeated passages must be removed from "
            "the files."
        )
    for split, label in (("val", "validation"), ("test", "test")):
        fraction = findings.overlap.get(split, 0)
        if fraction >= MUCH_OVERLAP:
            yield (
                f"{fraction:.0%} of the {label} split is also in the training split, so its loss "
                f"will look better than it is. {remedy}"
            )


def _junk_warnings(selection: FileSelection, findings: Findings) -> Iterator[str]:
    """Yield a warning if much of the text, or of the validation split, is base64 or numbers."""
    if max(findings.junk_fraction, findings.junk_fraction_of_val) >= _MUCH_JUNK:
        names = [selection.sources[index].name for index in findings.junk_files]
        yield (
            f"{findings.junk_fraction:.0%} of the text, and {findings.junk_fraction_of_val:.0%} of "
            "the validation split, is not language but base64 or bare numbers, such as pasted "
            f"images leave. It is in {short_list(names, 3)}. Remove it, or leave those files out "
            "of --data."
        )
