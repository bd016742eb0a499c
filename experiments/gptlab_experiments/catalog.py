"""Finding an experiment by its name or its file, and a protocol by its file."""

import importlib
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from gptlab import Experiment, GptlabError
from gptlab.config import Registry
from gptlab.plugins import import_file
from gptlab.support import did_you_mean, read_errors
from gptlab_experiments import scripts


def built_in() -> dict[str, ModuleType]:
    """Import the modules of gptlab's named experiments, and return them by name."""
    names = sorted(module.name for module in pkgutil.iter_modules(scripts.__path__))
    return {name: importlib.import_module(f"{scripts.__name__}.{name}") for name in names}


def is_file(name: str) -> bool:
    """Return whether a word on the command line names a Python file, judging by its extension."""
    return name.lower().endswith(".py")


def find_experiment(name: str, other_words: Iterable[str] = ()) -> Experiment:
    """Return the built-in experiment `name`, or the one that the .py file `name` defines.

    The error for an unknown name may also suggest one of `other_words`, such as a command.
    """
    if is_file(name):
        return _load_experiment_file(Path(name).expanduser().resolve())
    modules = built_in()
    if name not in modules:
        raise GptlabError(
            f"Unknown experiment {name!r}.{did_you_mean(name, [*modules, *other_words])}\n"
            f"Choose from: {', '.join(modules)}, or a .py file of your own."
        )
    experiment: Experiment = modules[name].experiment
    return experiment


def protocol_in(file: str, registry: Registry) -> str:
    """Return the name of the protocol that a .py file defines. Raise if `registry` lacks it."""
    path = Path(file).expanduser().resolve()
    module, _ = import_file(path)
    protocol = getattr(module, "protocol", None)
    name = getattr(protocol, "name", None)
    if name not in registry.protocols:
        raise GptlabError(f'{path} must set `protocol = gptlab.Experiment("name", ...)`.')
    return str(name)


def sets_experiment(file: str | Path, plainly: bool = False) -> bool:
    """Return whether a Python file may define `experiment`, judging by its text without running it.

    With `plainly`, it must mention gptlab and assign `experiment` at the top level.
    """
    with read_errors(Path(file)):
        source = Path(file).read_bytes()
    if plainly:
        return b"gptlab" in source and bool(re.search(rb"(?m)^experiment\s*[:=]", source))
    return bool(re.search(rb"\bexperiment\b\s*[:=,]|\bimport\b.*\bexperiment\b|gptlab.*\*", source))


def _load_experiment_file(path: Path) -> Experiment:
    """Run a user's file and return its `experiment`, which takes the file's name if it has none."""
    experiment = None
    # An unrelated script is never run. For a missing file, import_file raises the error.
    if not path.is_file() or sets_experiment(path):
        module, _ = import_file(path)
        experiment = getattr(module, "experiment", None)
    if not isinstance(experiment, Experiment):
        raise GptlabError(
            f'{path} must set `experiment = gptlab.Experiment("name", ...)`. '
            "A file that only defines a variant goes after --plugin."
        )
    copy = experiment.but(path.stem if experiment.name == "baseline" else experiment.name)
    # Loading the file loads its plugins, so that another process can get them too.
    copy.plugins = (path,)
    return copy
