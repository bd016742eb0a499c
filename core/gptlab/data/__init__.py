"""From files to batches: sources, text, split, tokenizer, token store, windows."""

from gptlab.data.corpus import Corpus
from gptlab.data.findings import MUCH_OVERLAP
from gptlab.data.token_cache import measure_text
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
