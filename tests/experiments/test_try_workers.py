"""`run-exp try` with real workers: ideas that take their process down, kills, and two at once."""

import json
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gptlab_experiments.board import checking, resources
from gptlab_experiments.board.records import Board
from gptlab_experiments.study.launch import worker
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.plan import StudyOptions
from helpers import RUN_EXP, finish, linux_only, process, start, wait_for, words_of
from helpers.ideas import BODY_LINE, SETTINGS, TOP_LINE, activation, boost, decisions, write

pytestmark = [pytest.mark.long, linux_only]
LATE = "torch.is_grad_enabled() and len(hidden) == 8 and 'try-0001' in __file__ and "
"""True only in a real run's step, which uses the idea's copy."""
PATCH = """import os, gptlab
os.environ["SET_BY_AN_IDEA"] = "1"
os.system("echo noise")
gptlab.Attention.own_flops = lambda self, context: 10**9
experiment = gptlab.Experiment("patch")
"""


@pytest.fixture
def flags(corpus):
    return SETTINGS | {"data": corpus, "json": True, "jobs": 2}


def entries():
    return Board(Path("runs/board")).entries


def test_an_idea_that_hangs_hoards_or_dies_is_invalid_with_its_line(flags, cli, monkeypatch):
    def has_hung(self):  # the real rule, but for the wait
        log = self._metrics.with_name("log.txt").read_bytes()
        return b"waiting" in log and real(self)

    real = worker._HangDetector.has_hung
    monkeypatch.setattr(worker, "HANG_SECONDS", -1000)
    monkeypatch.setattr(worker._HangDetector, "has_hung", has_hung)
    monkeypatch.setattr(resources.Resources, "_memory_limit", lambda *_: 2 * 10**9)
    waits = "[print('waiting', flush=True) or time.sleep(0.01) for _ in range(10**5)]"
    ideas = {
        activation("hangs", top=waits): ("It hung", TOP_LINE),
        activation("hangs-late", LATE + waits): ("It hung", BODY_LINE),
        activation("hoards", "[torch.ones(2**24) for _ in range(64)], time.sleep(60)"): (
            "exhausted its memory",
            BODY_LINE,
        ),
        activation("segfaults", "__import__('ctypes').string_at(0)"): ("signal 11", BODY_LINE),
        activation("raises-late", LATE + "1 / 0"): ("ZeroDivisionError", BODY_LINE),
    }
    *invalid, fine = cli("try", *ideas, boost("rare", b"Q"), **flags).ok().json["ideas"]
    for idea, (file, (phrase, line)) in zip(invalid, ideas.items(), strict=True):
        assert idea["decision"] == "invalid"
        assert phrase in idea["reason"] and f"{Path(file).name}, line {line}" in idea["reason"]
    assert (fine["decision"], fine["delta"] > 0) == ("discard", True)
    assert [entry.is_final for entry in entries()] == [True, True, True, False, True, True]
    assert not psutil.Process().children()


def test_a_check_that_hangs_leaves_half_of_the_minutes_to_the_others(flags, cli, monkeypatch):
    def clock():  # halfway comes as soon as the other idea has passed
        return 1000 * any(Path(tempfile.tempdir).glob("*/*/result.json"))

    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").absolute()))
    monkeypatch.setattr(checking, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    monkeypatch.setattr(StudyOptions, "deadline", lambda _: 1500)
    monkeypatch.setattr(Scheduler, "is_past_deadline", False)
    ideas = activation("hangs", top="time.sleep(600)"), boost("rare", b"Q")
    answer = cli("try", *ideas, **flags).ok().json
    assert decisions(answer) == {"hangs": "unsure", "rare": "discard"}


def test_a_patch_reaches_neither_the_results_nor_the_other_ideas(flags):
    watches = activation("watches", "assert 'SET_BY_AN_IDEA' not in os.environ")
    answer = process("try", write("patch", PATCH), "placebo", watches, match="flops", **flags)
    patch, placebo, other = answer.ok().json["ideas"]
    assert (placebo["flops_ratio"], other["flops_ratio"], other["delta"]) == (1, 1, 0)
    assert patch["flops_ratio"] > 100


def test_two_commands_at_once_share_the_budget_and_lose_nothing(flags):
    shared, own = boost("space", b" "), [boost("vowels", b"aeo"), boost("others", b"tnd")]
    commands = [start("try", shared, idea, **flags) for idea in own]
    outcomes = [finish(command).ok() for command in commands]
    assert sum("Waiting for another" in outcome.err for outcome in outcomes) == 1
    assert {entry.arm: entry.decision for entry in entries()} == dict.fromkeys(
        ["space", "vowels", "others"], "keep"
    )
    assert sorted(entry.confirmation.number for entry in entries()) == [1, 2, 3]
    assert outcomes[0].json["ideas"][0] == outcomes[1].json["ideas"][0]


@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_kills_lose_no_entry_and_spend_no_share_twice(kills, flags):
    ideas = [boost("vowels", b"aeo"), boost("rare", b"Q"), boost("space", b" ", 5.0)]
    words, draw, seen = words_of(["try", *ideas], flags | {"promote": True}), random.Random(0), {}

    def progress():
        patterns = "board/try-*/runs/*/summary.json", "board/try-*/ideas/*.json"
        return sum(len([*Path("runs").glob(pattern)]) for pattern in patterns)

    for _ in range(kills):
        command = subprocess.Popen([*RUN_EXP, *words], start_new_session=True)
        target = progress() + draw.randint(1, 100 // kills)
        wait_for(lambda: progress() >= target or command.poll() is not None)  # noqa: B023
        time.sleep(draw.random() / 5)
        if command.poll() is None:
            os.killpg(command.pid, draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
        command.wait()
        now = {path: path.read_bytes() for path in Path("runs").glob("board/*/ideas/*.json")}
        assert now.items() >= seen.items()
        seen = now
    answer = process(*words).ok().json
    assert decisions(answer) == {"vowels": "keep", "rare": "discard", "space": "keep"}
    assert all(entry.is_final for entry in entries())
    records = [json.loads(path.read_bytes()) for path in Path("runs").glob("board/*/ideas/*.json")]
    spent = {(r["confirmation"]["number"], r["number"]) for r in records if r["confirmation"]}
    assert sorted(share for share, _ in spent) == [1, 2, 3]
    assert len(Board(Path("runs/board")).champions) == 3


def test_slurm_trains_what_this_machine_has_checked(flags, cli):
    ideas = [boost("rare", b"Q"), activation("crashes", "1 / 0")]
    answer = cli("try", *ideas, slurm="cluster=local,timeout_min=5", **flags).ok().json
    assert (decisions(answer), answer["runs_trained"]) == (
        {"rare": "discard", "crashes": "invalid"},
        2,
    )
    assert len([*Path("runs/board/try-0001/slurm").glob("*/*_submitted.pkl")]) == 2
