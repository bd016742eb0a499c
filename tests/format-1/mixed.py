"""Builds a variant by name, and reads the file beside it. The stored study has its hash."""

import json
from pathlib import Path

import gptlab

DENSE_LAYERS = json.loads(Path(__file__).with_name("mixed.json").read_text())


def mixed(spec):
    return spec.build("ffn", "gelu" if spec.layer in DENSE_LAYERS else "moe")


@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "mixed", mixed)]
