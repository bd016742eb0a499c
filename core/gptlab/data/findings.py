"""What reading a corpus found that its user should know, as it is cached and as it is told."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gptlab.data import audit
from gptlab.data.concat import RawCorpus
from gptlab.data.text import Span
from gptlab.support.errors import short_list

MUCH_OVERLAP = MUCH_JUNK = 0.1
"""The shares from which copies, and text that is no language, get a warning."""


@dataclass(frozen=True)
class Findings:
    """Files go by their positions, since the same content may come back under other names."""

    empty: list[int]
    records_without_text: int
    repeats: int
    overlap: dict[str, float]
    not_language: list[int]
    """The files with most of it first."""
    not_language_share: float
    not_language_in_val: float

    @classmethod
    def of(cls, read: RawCorpus, spans: Mapping[str, Span]) -> "Findings":
        text, val = read.text, spans["val"]
        junk, in_val = audit.not_language(text, read.file_ends, val)
        starts = [0, *read.file_ends]
        return cls(
            [index for index, end in enumerate(read.file_ends) if end == starts[index]],
            read.records_without_text,
            read.duplicates,
            audit.overlaps(text, spans),
            sorted((i for i, length in enumerate(junk) if length), key=lambda i: -junk[i]),
            sum(junk) / len(text.whole),
            in_val / max(1, len(val)),
        )

    def notes(self, deduped: bool) -> Iterator[str]:
        if count := self.records_without_text:
            yield f"Skipped {count:,} record{'s' * (count > 1)} with no text."
        if deduped:
            yield f"--dedupe dropped {self.repeats:,} repeated document{'s' * (self.repeats != 1)}."

    def warnings(self, names: Sequence[str], deduped: bool) -> Iterator[str]:
        remedy = "Take the repeated passages out of the files, or keep one version of each."
        if self.repeats and not deduped:
            remedy = (
                f"--dedupe drops the documents that are whole copies ({self.repeats:,}). Other "
                "repeated passages must be taken out of the files."
            )
        for name, split in (("val", "validation"), ("test", "test")):
            if (share := self.overlap.get(name, 0)) >= MUCH_OVERLAP:
                yield (
                    f"{share:.0%} of the {split} split also stands in the training split, so its "
                    f"loss will look better than it is. {remedy}"
                )
        if max(self.not_language_share, self.not_language_in_val) >= MUCH_JUNK:
            yield (
                f"{self.not_language_share:.0%} of the text, and {self.not_language_in_val:.0%} of "
                "the validation split, is not language but base64 or bare numbers, as pasted "
                f"pictures leave. It is in {short_list((names[i] for i in self.not_language), 3)}. "
                "Take it out, or leave such files out of --data."
            )
