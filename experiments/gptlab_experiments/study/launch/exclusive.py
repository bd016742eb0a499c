"""Working with CUDA cards in exclusive mode, which only one process at a time may use.

A process holds such a card until it exits. So a study must not check, time or compile its arms
there itself, or no worker could train. It does those in a child process, which runs this file.
"""

import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import torch

from gptlab import GptlabError
from gptlab.api import load_run_corpus, prepare_run
from gptlab.config import Config
from gptlab.plugins import load_registry, resolve_all
from gptlab.training import PreparedRun, is_available, resolve_device

T = TypeVar("T")


def is_exclusive(config: Config) -> bool:
    """Return whether `config` trains on a card of this machine that processes cannot share."""
    is_cuda = is_available(config.machine.device) and resolve_device(config.machine)[0] == "cuda"
    return is_cuda and _has_exclusive_card()


@functools.cache
def _has_exclusive_card() -> bool:
    """Return whether nvidia-smi lists any card in exclusive mode. torch does not report it."""
    command = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    try:
        return b"Exclusive" in subprocess.run(command, capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def must_train_here(config: Config) -> bool:
    """Return whether the card is exclusive, and this process holds it or is going to.

    A notebook may have used it already, or have a plugin that no other process can load.
    """
    if not is_exclusive(config):
        return False
    registry = config.registry
    in_memory = registry.is_in_memory or any(registry.origin(v).kind == "memory" for v in registry)
    return in_memory or any(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))


def needs_child(config: Config) -> bool:
    """Return whether this process has to leave the config's device free for the workers."""
    return is_exclusive(config) and not must_train_here(config)


def call_on_device(function: Callable[[list[PreparedRun]], T], runs: Sequence[PreparedRun]) -> T:
    """Return `function(runs)`, computed in a child process if the card must stay free.

    The function and its result must be ones that can be pickled.
    """
    if not any(needs_child(run.config) for run in runs):
        return function(list(runs))
    request = function, [run.config.settings for run in runs], runs[0].config.registry.files
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "reply")
        command = [sys.executable, "-P", "-m", __name__, str(reply)]
        status = subprocess.run(command, input=pickle.dumps(request), stdout=2).returncode
        if status:
            raise GptlabError(f"The process that tries the arms on the card failed ({status}).")
        result = pickle.loads(reply.read_bytes())
    if isinstance(result, GptlabError):
        raise result
    return cast(T, result)


def _answer(reply: Path) -> None:
    """Make the call that standard input asks for, and write its result or refusal to `reply`."""
    function, settings, plugins = pickle.load(sys.stdin.buffer)
    try:
        registry = load_registry(plugins)
        configs = [resolve_all([each], registry) for each in settings]
        result = function([prepare_run(c, load_run_corpus(c, quietly=True)) for c in configs])
    except GptlabError as error:
        result = GptlabError(str(error))
    reply.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
