"""How much of a sample is the training text itself."""

from gptlab.data.corpus import Tokens
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer


def longest_copy(sample: str, tokens: Tokens, tokenizer: Tokenizer) -> str:
    """The longest stretch of `sample` that stands, letter for letter, in `tokens`.

    Text is compared rather than ids, since a model can spell the same text with other tokens.
    """
    longest, carried = "", b""
    overlap = len(sample.encode())
    for chunk in tokens.chunks():
        raw = carried + tokenizer.to_bytes(chunk.tolist())
        text, carried = raw.decode(errors="ignore"), raw[max(0, len(raw) - overlap) :]
        text = text.replace(END_OF_TEXT, "\0")
        for stretch in sample.split(END_OF_TEXT):
            start = 0
            while start + len(longest) < len(stretch):
                candidate = stretch[start : start + len(longest) + 1]
                if candidate in text:
                    longest = candidate
                else:
                    start += 1
    return longest
