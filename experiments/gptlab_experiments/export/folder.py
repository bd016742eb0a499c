"""Writing the exported folder."""

from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import Registry
from gptlab.data import END_OF_TEXT
from gptlab.storage import load_model, open_source, weights_of, write_tensors
from gptlab.support import replacing, to_json, writing
from gptlab_experiments.export.architectures import architecture_of, convert, refuse_multipliers
from gptlab_experiments.export.tokenizer import tokenizer_json


def export_run(run: str, folder: Path, registry: Registry, weights: str) -> dict[str, Any]:
    with writing(folder):
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise GptlabError(f"{folder} is not empty, and is never overwritten. Name a new one.")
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
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_text(to_json(content, indent=1), encoding="utf-8")
    return {"folder": str(folder), "architecture": config["architectures"][0]}
