"""Run studies side by side under one runs/ folder, stop them at random, and ask again at once.

    python study_killer.py KILLS SEED '[["study", ...], ["study", ...]]'

Each attempt is forked from this process, which saves importing torch. Their workers are real.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import torch._dynamo  # noqa: F401

import gptlab_experiments.study.report.run_plots  # noqa: F401
from gptlab_experiments.cli.main import run


def a_worker(pid, draw):
    with contextlib.suppress(psutil.Error, IndexError):
        draw.choice(psutil.Process(pid).children(recursive=True)).kill()


BLOWS = {
    "kill -9 of the study alone": lambda pid, draw: os.kill(pid, signal.SIGKILL),
    "kill -9 of all its processes": lambda pid, draw: os.killpg(pid, signal.SIGKILL),
    "Ctrl-C": lambda pid, draw: os.killpg(pid, signal.SIGINT),
    "SIGTERM": lambda pid, draw: os.kill(pid, signal.SIGTERM),
    "kill -9 of a worker": a_worker,
}


def attempt(words, home, log):
    if not (pid := os.fork()):
        os.setsid()
        os.chdir(home)
        os.environ["GPTLAB_CACHE"] = str(Path("cache").absolute())
        for stream in (1, 2):
            os.dup2(os.open(log.name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv[1:] = words
        try:
            run()
        except SystemExit as end:
            sys.stdout.flush()
            os._exit(end.code)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(99)
    return pid


def ordeal(words, home, name, draw, blows, kills):
    """A generator, which yields while it waits. It ends when the study has, undisturbed."""
    log = home / f"{name}.log"
    log.touch()
    while True:
        start, pid = log.stat().st_size, attempt(words, home, log)
        blow = draw.choice([*BLOWS]) if len(blows) < kills else None
        # By progress, since most of an attempt's seconds go to its workers' imports.
        runs, delay = draw.choice([0, 1, 1, 2, 3, 5]), draw.random()
        struck, due = False, None
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if due is None and log.read_bytes()[start:].count(b", seed ") >= runs:
                due = time.monotonic() + 0.02 + delay * (0.7 if runs else 5)
            if blow and not struck and due and time.monotonic() > due and len(blows) < kills:
                BLOWS[blow](pid, draw)
                blows.append(struck := blow)
            yield
        code = os.waitstatus_to_exitcode(ended[1])
        assert code in (0, 1, 130, -signal.SIGKILL) if struck else code == 0, (code, log)
        assert "Traceback" not in log.read_text(encoding="utf-8"), log
        if code == 0:
            return


def is_ours(process):
    with contextlib.suppress(psutil.Error):
        return Path(process.cwd()).parent == Path.cwd()


if __name__ == "__main__":
    kills, seed, studies = map(json.loads, sys.argv[1:])
    blows, homes = [], []
    while len(blows) < kills:
        homes.append(home := Path(f"home-{len(homes)}"))
        home.mkdir()
        ordeals = [
            ordeal(words, home, index, random.Random(f"{seed} {home} {index}"), blows, kills)
            for index, words in enumerate(studies)
        ]
        for _ in itertools.zip_longest(*ordeals):
            time.sleep(0.02)
    _, left = psutil.wait_procs([*filter(is_ours, psutil.process_iter())], timeout=30)
    left = [each.cmdline() for each in left if each.status() != psutil.STATUS_ZOMBIE]
    print(json.dumps({"homes": [*map(str, homes)], "blows": blows, "left": left}))
