"""From files to batches: sources, text, split, tokenizer, token store, windows."""

from gptlab.data.batches import Windows, gather, scoring_batches, share_of
from gptlab.data.corpus import Corpus, CorpusRecord, Split, longest_copy
from gptlab.data.store import load_corpus
from gptlab.data.tokenizer import BYTES, END_OF_TEXT, Tokenizer
