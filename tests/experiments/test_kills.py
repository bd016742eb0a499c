"""Studies that are killed at random end as undisturbed ones do."""

import json
import sys
from collections import Counter
from pathlib import Path

import filelock
import pytest

from helpers import ROOT, finish, linux_only, start, words_of

pytestmark = linux_only
JUDGED = "comparisons", "trends"


@pytest.mark.parametrize(
    ("kills", "most_seeds", "jobs"),
    [(3, 4, 1), *(pytest.param(100, 7, jobs, marks=pytest.mark.slow) for jobs in (1, 2))],
)
@pytest.mark.long
def test_two_studies_in_one_folder_end_with_their_verdicts_however_they_are_killed(
    kills, most_seeds, jobs, tiny, cli, trained
):
    flags = tiny | {"layers": 1, "eval_every": 6, "checkpoint_every": 2, "threads": 1}
    flags |= {"seeds": "auto", "max_seeds": most_seeds, "margin": 0.005, "jobs": jobs}
    studies = {
        "ladder": words_of(["study", "baseline", "rope"], flags | {"ladder": "24,32"}),
        "plain": words_of(["study", "baseline", "rope", *["swiglu"] * (kills > 3)], flags),
    }
    expected = {
        name: cli(*words, out=f"alone-{name}", json=True).ok().json
        for name, words in studies.items()
    }
    together = json.dumps([[*words, f"--out=runs/{name}"] for name, words in studies.items()])
    killer = [sys.executable, ROOT / "tests" / "helpers" / "study_killer.py"]
    done = finish(start(kills, jobs, together, command=killer), seconds=3600).ok().json
    print(len(done["homes"]), "pairs of studies:", Counter(done["blows"]))
    assert (len(done["blows"]), done["left"]) == (kills, [])
    for home in map(Path, done["homes"]):
        for name, answer in expected.items():
            found = json.loads((home / "runs" / name / "study.json").read_text(encoding="utf-8"))
            assert [found[key] for key in JUDGED] == [answer[key] for key in JUDGED]
        for lock in home.rglob("*.lock"):
            with filelock.FileLock(lock, timeout=0):
                pass
        assert not [*home.glob("runs/**/.*.partial")]
    logs = [log.read_text(encoding="utf-8") for log in Path().glob("home-*/*.log")]
    assert any(" from other studies" in log and ", 0 of them" not in log for log in logs)
