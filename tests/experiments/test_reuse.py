"""A study keeps every run that still holds, and no other."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gptlab.plugins import provenance
from helpers import ROOT, process


@pytest.fixture
def old():
    """Studies that the first release wrote. The extended one is kept without its weights."""
    shutil.copytree(ROOT / "tests" / "format-1", ".", dirs_exist_ok=True)


def stored(folder):
    return json.loads(Path(folder, "study.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("folder", ["study", "extended-study"])
def test_a_finished_study_of_the_first_release_trains_nothing(folder, old, cli, trained):
    before = stored(folder)["comparisons"]
    for _ in range(2):
        assert (
            cli("resume", folder, plugin="mixed.py", json=True).ok().json["comparisons"] == before
        )
    assert cli(*stored(folder)["command"].split()[1:]).code == 0
    assert not trained


def test_a_study_of_the_first_release_trains_only_what_is_new_or_edited(old, cli, trained):
    flags = {"out": "extended-study", "plugin": "mixed.py", "seeds": 4, "json": True}
    (row,) = cli("study", **flags).ok().json["comparisons"]
    assert trained == ["baseline, seed 3", "ffn=mixed, seed 3"]
    assert row["differences"]["steps"] == [10, 7]  # as it was timed then
    assert "extended from 2 to 4" in row["caveats"][-1]
    trained.clear()
    Path("mixed.py").write_text(Path("mixed.py").read_text().replace('"moe"', '"swiglu"'))
    cli("study", **flags | {"seeds": 1}).ok()
    assert trained == ["ffn=mixed, seed 0"]


@pytest.fixture
def copy_of_gptlab(tmp_path):
    """The environment that runs a copy, which a test may edit."""
    for part in ("core", "variants"):
        shutil.copytree(ROOT / part, part)
    return {"PYTHONPATH": os.pathsep.join(str(tmp_path / part) for part in ("core", "variants"))}


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


def test_only_code_that_affects_an_arms_numbers_retrains_it(tiny, cli, trained, copy_of_gptlab):
    cli("study", "baseline", "rope", **tiny, seeds=1, out="s").ok()

    def retrained():
        before = set(Path("s/runs").iterdir())
        process("resume", "s", env=copy_of_gptlab).ok()
        return sorted(
            path.name.partition("-")[0] for path in set(Path("s/runs").iterdir()) - before
        )

    edit("core/gptlab/listeners/terminal.py", "15.0", "16.0")
    edit("core/gptlab/config/schema.py", "Attention heads.", "Heads.")
    edit("core/gptlab/model/gpt.py", "The whole model", "All of the model")
    edit("variants/gptlab_variants/muon.py", "3.4445", "3.4")
    assert retrained() == []
    edit("variants/gptlab_variants/rope.py", "-torch.arange", "-0.5 * torch.arange")
    assert retrained() == ["rope"]
    assert "pos=rope" in cli("compare", *Path("s/runs").iterdir(), control="rope").out


@pytest.mark.parametrize(
    "file",
    [
        "model/build",
        "model/fast",
        "training/optim",
        "training/loop",
        "data/batches",
        "support/seeds",
    ],
)
def test_an_edit_to_code_that_affects_numbers_changes_the_cores_fingerprint(file, monkeypatch):
    shutil.copytree(ROOT / "core", "core")
    real = provenance.core_origin().source
    monkeypatch.setattr(provenance, "__file__", "core/gptlab/plugins/provenance.py")
    uncached = provenance.core_origin.__wrapped__
    before = uncached().source
    with Path(f"core/gptlab/{file}.py").open("a") as source:
        source.write("EDITED = True")
    assert real == before != uncached().source
