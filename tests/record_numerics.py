"""Pair each version of the numerics with today's source. Run it after editing code that trains.

python tests/record_numerics.py

It changes no version. If the edit is meant to change the bits, raise the version in numerics.json
yourself. `pytest -m long tests/test_numerics.py` checks that every other run keeps its bits.
"""

import json

from gptlab.plugins import load_registry
from gptlab.plugins.numerics import CORE_FOLDER, MANIFEST, core_files
from gptlab.support.source_code import source_fingerprint


def manifests():
    """Return what each numerics.json should hold, by its path."""
    registry = load_registry()
    parts = {(CORE_FOLDER / MANIFEST, "core"): core_files()}
    for origin in map(registry.origin, registry):
        if origin.name == "gptlab" and origin.path != CORE_FOLDER:
            parts[origin.path.with_name(MANIFEST), origin.path.stem] = origin.files
    found = {}
    for (path, name), files in sorted(parts.items()):
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        version = stored.get(name, {}).get("version", 1)
        found.setdefault(path, {})[name] = {"version": version, "source": source_fingerprint(files)}
    return found


if __name__ == "__main__":
    for path, entries in manifests().items():
        lines = ",\n".join(f' "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
