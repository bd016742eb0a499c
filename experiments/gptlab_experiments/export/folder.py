"""Writing the exported folder."""

import re
import shutil
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import Registry
from gptlab.data import END_OF_TEXT
from gptlab.storage import load_model, open_source, weights_of, write_tensors
from gptlab.support import atomic_write, to_json, write_errors
from gptlab_experiments.export.architectures import architecture_of, convert, refuse_multipliers
from gptlab_experiments.export.tokenizer import tokenizer_json

_UNFINISHED = ".unfinished-export"
"""It is there from before the first file until after the last."""
_OURS = r"\.\w+\.partial|model\.safetensors|(tokenizer|tokenizer_config|(generation_)?config)\.json"


def export_run(run: str, folder: Path, registry: Registry, weights: str) -> dict[str, Any]:
    leftovers = _left_by_a_killed_export(folder)
    source = open_source(run, registry, weights)
    settings, tokenizer = source.config.settings, source.tokenizer()
    architecture = architecture_of(settings)
    refuse_multipliers(model := load_model(source))
    config, tensors = convert(architecture, settings, weights_of(model))
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer and tokenizer.end_of_text)
    files: dict[str, dict[str, Any]] = {}
    if tokenizer:
        files["tokenizer.json"] = tokenizer_json(tokenizer)
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": END_OF_TEXT,
            "eos_token": END_OF_TEXT,
            "model_max_length": settings["context"],
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        files["generation_config.json"] = ends | {"suppress_tokens": tokenizer.textless_ids or None}
    files["config.json"] = config | ends
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _UNFINISHED).mkdir(exist_ok=True)
        for path in leftovers:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    for name, content in files.items():
        with atomic_write(folder / name) as partial:
            partial.write_text(to_json(content, indent=1), encoding="utf-8")
    (folder / _UNFINISHED).rmdir()
    return {"folder": str(folder), "architecture": config["architectures"][0]}


def _left_by_a_killed_export(folder: Path) -> list[Path]:
    """Anything else in it is refused."""
    with write_errors(folder):
        found = [path for path in folder.glob("*") if path.name != _UNFINISHED]
        is_ours = all(re.fullmatch(_OURS, path.name) for path in found)
        if folder.is_file() or (found and not (is_ours and (folder / _UNFINISHED).exists())):
            raise GptlabError(f"{folder} is not empty, and is never overwritten. Name a new one.")
    return found
