"""What lies on disk: a run's folder, its weights, and Hugging Face's GPT-2."""

from gptlab.storage.checkpoint import (
    load_checkpoint,
    mismatches,
    save_checkpoint,
    save_weights,
    weights_of,
    write_tensors,
)
from gptlab.storage.folder import CostRecord, RunFolder, RunRecord
from gptlab.storage.huggingface import GPT2_FIXED, byte_alphabet, gpt2_names, transposed_if_conv1d
from gptlab.storage.sources import StoredRun, load_model, open_source
