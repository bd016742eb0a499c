"""Turning documents into batches: concatenating, splitting, tokenizing, caching and sampling."""

from gptlab.data.corpus import Corpus
from gptlab.data.notices import MUCH_OVERLAP
from gptlab.data.sampled_batches import is_sampled
from gptlab.data.task import MEAN_LOSS
from gptlab.data.task_batches import TaskMetric
from gptlab.data.token_cache import count_characters, hash_tokenizing_code
from gptlab.data.tokenizer import END_OF_TEXT, Tokenizer
