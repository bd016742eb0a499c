"""Writing a run's weights, config and tokenizer as a Hugging Face model folder."""

import re
import shutil
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import Registry
from gptlab.data import Tokenizer
from gptlab.model import merge_linear_layers
from gptlab.storage import load_model, note_code_changes, open_source, write_tensors
from gptlab.support import atomic_write, to_json, write_errors
from gptlab_experiments.export.architectures import check_no_modifiers, convert, match_architecture
from gptlab_experiments.export.tokenizer import tokenizer_json

_UNFINISHED_MARKER = ".unfinished-export"
"""A subfolder that exists from before an export's first file is written until after its last."""
_EXPORTED_NAMES = (
    r"\.\w+\.partial|model\.safetensors|(tokenizer|tokenizer_config|(generation_)?config)\.json"
)


def export_run(run: str, folder: Path, registry: Registry, weights: str) -> dict[str, Any]:
    """Write a run to a new `folder` as a transformers model, and return its path and architecture.

    `weights` is the value of --weights, which chooses between the run's last and best weights.
    """
    leftovers = _find_leftover_files(folder)
    source = open_source(run, registry, weights)
    note_code_changes(source)
    settings = source.config.settings
    tokenizer = source.tokenizer()
    architecture = match_architecture(source.config)
    model = load_model(source)
    merge_linear_layers(model)
    check_no_modifiers(model)
    config, tensors = convert(architecture, settings, model)
    files = _json_files(config, tokenizer, settings["context"])
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _UNFINISHED_MARKER).mkdir(exist_ok=True)
        for path in leftovers:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    for name, content in files.items():
        with atomic_write(folder / name) as partial:
            partial.write_text(to_json(content, indent=1), encoding="utf-8")
    (folder / _UNFINISHED_MARKER).rmdir()
    return {"folder": str(folder), "architecture": config["architectures"][0]}


def _json_files(
    config: dict[str, Any], tokenizer: Tokenizer | None, context: int
) -> dict[str, dict[str, Any]]:
    """Return the content of each JSON file of an export, by its name, with config.json last."""
    end_of_text = tokenizer.end_of_text if tokenizer else None
    special_ids = {"bos_token_id": end_of_text, "eos_token_id": end_of_text}
    files: dict[str, dict[str, Any]] = {}
    if tokenizer:
        files["tokenizer.json"] = tokenizer_json(tokenizer)
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": tokenizer.end_of_text_name,
            "eos_token": tokenizer.end_of_text_name,
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        generation = special_ids | {"suppress_tokens": tokenizer.textless_ids or None}
        if "n_positions" in config:
            # A pipeline would otherwise add 256 tokens, and run past the learned positions.
            generation["max_length"] = context
        files["generation_config.json"] = generation
    files["config.json"] = config | special_ids
    return files


def _find_leftover_files(folder: Path) -> list[Path]:
    """Return the files that a killed export left in `folder`. Raise if it holds anything else."""
    with write_errors(folder):
        paths = [path for path in folder.glob("*") if path.name != _UNFINISHED_MARKER]
        has_only_exported_names = all(re.fullmatch(_EXPORTED_NAMES, path.name) for path in paths)
        is_killed_export = has_only_exported_names and (folder / _UNFINISHED_MARKER).exists()
        if folder.is_file() or (paths and not is_killed_export):
            raise GptlabError(f"{folder} is not empty, and is never overwritten. Name a new one.")
    return paths
