"""--match time times the arms once, and a resumed study keeps the steps that it trained for."""

import json
import shutil
from pathlib import Path

import pytest

from gptlab_experiments import run_study
from gptlab_experiments.study import prepare

pytestmark = pytest.mark.long


@pytest.fixture
def timings(monkeypatch):
    """The seconds for a step of each arm that the next timings will find, in order."""
    queue = []
    monkeypatch.setattr(prepare, "step_seconds", lambda runs, rounds: queue.pop(0))
    return queue


@pytest.fixture
def study(tiny, trained, unchecked):
    def run(*arms, **flags):
        trained.clear()
        results = run_study(*arms, **tiny | {"steps": 12} | flags, seeds=1, match="time", out="s")
        return [[round(arm["tokens"] / 64) for arm in group["arms"]] for group in results["tables"]]

    return run


def forget_which_arms_were_timed():
    """Releases stored the steps under keys that can no longer be computed."""
    plan = json.loads(Path("s/plan.json").read_bytes())
    plan |= {"steps": {}, "unkeyed_steps": list(plan["steps"].values())}
    Path("s/plan.json").write_text(json.dumps(plan), encoding="utf-8")


def test_spelling_out_a_default_does_not_time_the_arms_again(study, timings, trained):
    timings += [[1, 2], [1, 3]]
    assert study("baseline", "rope") == [[12, 6]]
    assert study("baseline", "rope", dropout=0, min_lr=0.0002) == [[12, 6]]
    assert not trained


def test_groups_that_differ_in_their_learning_rate_keep_their_own_steps(study, timings, trained):
    timings += [[1, 2], [1, 3]]
    assert study("baseline", "rope", vary="lr=0.001,0.002") == [[12, 6], [12, 4]]
    forget_which_arms_were_timed()
    assert study("baseline", "rope", vary="lr=0.001,0.002") == [[12, 6], [12, 4]]
    assert not trained


def test_only_an_arm_that_had_not_started_takes_a_new_timing(study, timings, trained):
    timings += [[1, 2, 2], [1, 3, 4]]
    assert study("baseline", "rope", "swiglu") == [[12, 6, 6]]
    forget_which_arms_were_timed()
    shutil.rmtree(*Path("s/runs").glob("swiglu-*"))
    assert study("baseline", "rope", "swiglu") == [[12, 6, 3]]
    assert trained == ["swiglu, seed 0"]
