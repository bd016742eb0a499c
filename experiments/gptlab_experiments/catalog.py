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
    names = sorted(module.name for module in pkgutil.iter_modules(scripts.__path__))
    return {name: importlib.import_module(f"{scripts.__name__}.{name}") for name in names}


def is_file(name: str) -> bool:
    return name.lower().endswith(".py")


def find_experiment(name: str, other_words: Iterable[str] = ()) -> Experiment:
    """`other_words` are what else the user may have meant, such as a command."""
    if is_file(name):
        return _from_file(Path(name).expanduser().resolve())
    known = built_in()
    if name not in known:
        raise GptlabError(
            f"Unknown experiment {name!r}.{did_you_mean(name, [*known, *other_words])}\n"
            f"Choose from: {', '.join(known)}, or a .py file of your own."
        )
    experiment: Experiment = known[name].experiment
    return experiment


def protocol_in(file: str, registry: Registry) -> str:
    path = Path(file).expanduser().resolve()
    name = getattr(getattr(import_file(path)[0], "protocol", None), "name", None)
    if name not in registry.protocols:
        raise GptlabError(f'{path} must set `protocol = gptlab.Experiment("name", ...)`.')
    return str(name)


def sets_experiment(file: str | Path, plainly: bool = False) -> bool:
    """Whether it may, or plainly does, judging by its text. No file is run in order to find out."""
    with read_errors(Path(file)):
        source = Path(file).read_bytes()
    if plainly:
        return b"gptlab" in source and bool(re.search(rb"(?m)^experiment\s*[:=]", source))
    return bool(re.search(rb"\bexperiment\b\s*[:=,]|\bimport\b.*\bexperiment\b|gptlab.*\*", source))


def _from_file(path: Path) -> Experiment:
    is_other = path.is_file() and not sets_experiment(path)
    found = None if is_other else getattr(import_file(path)[0], "experiment", None)
    if not isinstance(found, Experiment):
        raise GptlabError(
            f'{path} must set `experiment = gptlab.Experiment("name", ...)`. '
            "A file that only defines a variant goes after --plugin."
        )
    # The file stands for its plugins, so that another process can load them too.
    experiment = found.but(path.stem if found.name == "baseline" else found.name)
    experiment.plugins = (path,)
    return experiment
