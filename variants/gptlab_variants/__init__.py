"""The variants that ship with gptlab. Each file is a whole plugin; this one only gathers them."""

import importlib
import pkgutil

from gptlab import Variant, hookimpl


@hookimpl
def gptlab_variants() -> list[Variant]:
    files = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return [variant for file in files for variant in file.gptlab_variants()]
