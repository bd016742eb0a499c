"""Kill real runs at random moments, and bring each to its end.

    python killer.py KILLS WORDS...

Each attempt is forked from this process, so that no kill is wasted on importing torch.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401

from gptlab_experiments.cli.dispatch import main


def attempt(name, words, kill_after=None):
    """Whether it was killed."""
    if not (pid := os.fork()):
        os.environ["GPTLAB_CACHE"] = f"{name}-cache"
        os.dup2(2, 1)
        began = Path(name, "config.json").exists()
        os._exit(main(["resume", name] if began else [*words, "--out", name]))
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return code != 0


def moment(name):
    if not Path(name, "config.json").exists():
        return "preparing"
    return "saving" if any(Path(name).glob(".*.partial")) else "training"


if __name__ == "__main__":
    kills, words = int(sys.argv[1]), sys.argv[2:]
    began = time.monotonic()
    attempt("whole", words)
    length, draw = time.monotonic() - began, random.Random(0)
    moments, names = [], []
    while len(moments) < kills:
        names.append(name := f"killed-{len(names)}")
        for _ in range(2):
            if attempt(name, words, draw.uniform(0, 0.8 * length)):
                moments.append(moment(name))
        attempt(name, words)
    print(json.dumps({"runs": names, "moments": moments}))
