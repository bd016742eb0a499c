"""Reading and writing a run's folder, its weights, and Hugging Face's GPT-2."""

from gptlab.storage.checkpoint import weights_of, write_tensors
from gptlab.storage.folder import RunFolder, RunRecord
from gptlab.storage.huggingface import GPT2_FIXED, gpt2_names, transposed_if_conv1d
from gptlab.storage.huggingface_tokenizer import byte_alphabet
from gptlab.storage.migrations import RELEASED_NUMERICS, is_from_first_release, migrate_plugin
from gptlab.storage.sources import (
    RunSource,
    code_changes,
    load_model,
    note_code_changes,
    open_source,
)
