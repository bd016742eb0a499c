"""Versions of gptlab's numerics, so that a refactoring does not make studies retrain.

The core and each built-in variant have a version, which is raised only when they train other bits.
A run records these versions rather than hashes of the code. Each package's numerics.json pairs the
version with a fingerprint of the source that it was tested on. Source that someone has edited in a
clone no longer has that fingerprint, so it has no version, and its runs are trained anew.

A change to the core's rounding alone raises only the minor version, which reuse ignores.
"""

import json
from pathlib import Path

from gptlab.support.files import read_errors

MANIFEST = "numerics.json"
MINOR_VERSION = 1
CORE_FOLDER = Path(__file__).parents[1]

_AFFECTS_NUMBERS = (
    *("model", "training", "support/seeds.py", "plugins/hooks.py", "plugins/gpt2.py"),
    *("data/batches.py", "data/corpus.py", "data/tokenizer.py"),
    *("data/sampler.py", "data/sampled_batches.py", "data/task.py", "data/task_batches.py"),
    *("storage/checkpoint.py", "storage/checkpointer.py", "storage/huggingface.py"),
)
"""The rest of the core only produces settings and text, which a run records for themselves."""
_ONLY_REPORTS = (
    *("__init__.py", "continuations.py", "divergence.py"),
    *("generate.py", "memory.py", "signals.py"),
)


def core_files() -> list[Path]:
    """Return the core's source files that can change the numbers that a run produces."""
    files: list[Path] = []
    for part in _AFFECTS_NUMBERS:
        path = CORE_FOLDER / part
        # A folder that has moved is then read as a file and fails, instead of being left out.
        files += sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return [file for file in files if file.name not in _ONLY_REPORTS]


def numerics_version(package: Path, name: str, source: str) -> str | None:
    """Return a version such as "v1" if the package's manifest lists `name` with this `source`."""
    path = package / MANIFEST
    with read_errors(path):
        entry = json.loads(path.read_bytes()).get(name) if path.exists() else None
        return f"v{entry['version']}" if entry and entry["source"] == source else None
