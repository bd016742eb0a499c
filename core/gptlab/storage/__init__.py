"""Reading and writing a run's folder, its weights, and Hugging Face's models."""

from gptlab.storage.checkpoint import weights_of, write_tensors
from gptlab.storage.folder import RunFolder, RunRecord
from gptlab.storage.huggingface import HEAD
from gptlab.storage.huggingface_tokenizer import byte_alphabet
from gptlab.storage.migrations import RELEASED_NUMERICS, is_from_first_release, migrate_plugin
from gptlab.storage.sources import (
    RunSource,
    load_model,
    note_code_changes,
    open_source,
)
