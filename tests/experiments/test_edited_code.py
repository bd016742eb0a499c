"""Weights are never run silently by other code than theirs, and no verdict is overwritten."""

import re
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab_experiments import load_study
from helpers import InterruptAt

IDEA = """
import importlib, gptlab
helper = importlib.import_module("scales")
class Mine(gptlab.FeedForward):
    def activate(self, hidden):
        return helper.SCALE * hidden.relu()
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "mine", Mine)]
"""
NOTICE = "idea.py is not the code that began this run"


@pytest.fixture(autouse=True)
def _idea():
    Path("idea.py").write_text(IDEA, encoding="utf-8")
    Path("scales.py").write_text("SCALE = 1", encoding="utf-8")


def edit(file):
    text = Path(file).read_text(encoding="utf-8")
    Path(file).write_text(text.replace("relu", "abs").replace("= 1", "= 9"), encoding="utf-8")


@pytest.mark.parametrize("file", ["idea.py", "scales.py"])
@pytest.mark.long
def test_every_use_of_the_weights_notices_an_edit_and_the_old_code_can_be_had(
    file, tiny, cli, capsys
):
    run = gptlab.train(**tiny, ffn="mine", plugins=["idea.py"], out="run")
    commands = [("eval", "run"), ("sample", "run"), ("--init-from=run", "--steps=1")]
    assert not [words for words in commands if NOTICE in cli(*words, plugin="idea.py").ok().err]
    edit(file)
    for words in commands:
        assert NOTICE in cli(*words, plugin="idea.py").ok().err
    assert NOTICE in cli("export", "run", "model", plugin="idea.py").err
    gptlab.load("run", plugins=["idea.py"])
    (copy,) = re.findall(r"The run's copy is (.*)\.$", capsys.readouterr().err, re.MULTILINE)
    again = cli("eval", "run", plugin=copy, json=True).ok()
    assert NOTICE not in again.err
    assert again.json["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-6)


def test_the_stored_source_is_never_run_unasked(tiny, cli, unchecked):
    gptlab.train(**tiny, ffn="mine", plugins=["idea.py"], out="run")
    (copy,) = Path("run").rglob("idea.py")
    assert copy.read_text("utf-8") == IDEA
    copy.write_text("open('ran', 'w')", encoding="utf-8")
    cli("eval", "run").refused("--plugin")
    cli("eval", "run", plugin="idea.py").ok()
    assert not Path("ran").exists()


def test_a_run_that_two_versions_trained_is_an_arm_of_its_own(tiny, cli, unchecked):
    gptlab.train(**tiny, ffn="mine", plugins=["idea.py"], out="runs/whole")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, ffn="mine", plugins=["idea.py", InterruptAt(2)], out="runs/2", seed=1)
    edit("idea.py")
    assert NOTICE in cli("resume", "runs/2", plugin="idea.py").ok().err
    assert len(cli("compare", "runs", json=True).json["tables"][0]["arms"]) == 2
    assert len(list(Path("runs/2").rglob("idea.py"))) == 2


@pytest.mark.long
def test_a_study_keeps_its_verdict_on_the_earlier_code(tiny, cli, trained):
    def study(seeds):
        words = "study", "baseline", "ffn=mine", "rope", "--plugin=idea.py"
        return cli(*words, **tiny, seeds=seeds, out="s", json=True).ok()

    study(1)
    first = study(2).json["comparisons"]
    assert not Path("s/earlier").exists()  # more seeds of the same code replace nothing

    edit("idea.py")
    mine, rope = cli("eval", "s", plugin="idea.py", json=True).ok().json["comparisons"]
    assert (mine["verdict"], mine["delta"], NOTICE in mine["sentence"]) == (None, None, True)
    assert rope["delta"] == pytest.approx(first[1]["delta"], abs=1e-5)

    for _ in range(2):
        second = study(2)
    (earlier,) = Path("s/earlier").iterdir()
    assert str(earlier) in second.err
    assert second.json["comparisons"][0]["delta"] != first[0]["delta"]
    assert cli("compare", earlier, json=True).ok().json["comparisons"] == first
    assert load_study(earlier)["comparisons"][0]["delta"] == first[0]["delta"]
    assert (earlier / "report.html").exists()


CELL = """
import functools, types, torch, gptlab
class Dotted(dict):
    __getattr__ = dict.__getitem__
A, B, LEAKY = Dotted(k=1), types.SimpleNamespace(j=1), torch.nn.LeakyReLU(0.1)
LOG, SETTINGS, SCALE = [], {"shift": 0}, 1
def squash(x):
    return A.k * B.j * LEAKY(x.relu())
class Base(gptlab.FeedForward):
    power = 1
class Mine(Base):
    def __init__(self, spec, gain):
        super().__init__(spec)
        self.gain = gain
    def activate(self, hidden):
        LOG.append(len(LOG))
        return self.gain * SCALE * squash(hidden + SETTINGS["shift"]) ** self.power * 2
variant = gptlab.Variant("ffn", "mine", functools.partial(Mine, gain=1))
"""


def run_cell(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return [namespace["variant"]]


@pytest.mark.parametrize(
    "change",
    [
        ("* 2", "* 3"),
        ("relu", "tanh"),
        ("power = 1", "power = 2"),
        ("gain=1", "gain=2"),
        pytest.param(("k=1", "k=2"), marks=pytest.mark.long),
        pytest.param(("j=1", "j=2"), marks=pytest.mark.long),
        pytest.param(("0.1", "0.2"), marks=pytest.mark.long),
        ('"shift": 0', '"shift": 1'),
        ("}, 1", "}, 2"),
    ],
)
def test_two_versions_of_a_notebooks_class_are_two_arms(change, tiny, cli, unchecked, capsys):
    tiny |= {"steps": 1, "ffn": "mine"}
    first, rerun, edited = run_cell(CELL), run_cell(f"\n\n{CELL}"), run_cell(CELL.replace(*change))
    for seed, plugins in enumerate([first, first, rerun, edited]):
        gptlab.train(**tiny, seed=seed, plugins=plugins, out=f"runs/{seed}")
    arms = cli("compare", "runs", json=True).json["tables"][0]["arms"]
    assert [len(arm["runs"]) for arm in arms] == [3, 1]
    for plugins in (first, rerun, edited):
        gptlab.load("runs/0", plugins=plugins)
        assert ("--ffn mine is not the code" in capsys.readouterr().err) == (plugins is edited)


def test_a_run_that_is_resumed_with_an_edited_cell_is_an_arm_of_its_own(tiny, cli, unchecked):
    gptlab.train(**tiny, ffn="mine", plugins=run_cell(CELL), out="runs/0")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(
            **tiny, ffn="mine", plugins=[*run_cell(CELL), InterruptAt(2)], out="runs/1", seed=1
        )
    gptlab.resume("runs/1", plugins=run_cell(CELL.replace("* 2", "* 3")))
    assert len(cli("compare", "runs", json=True).json["tables"][0]["arms"]) == 2


class InThisFile(gptlab.FeedForward):
    def activate(self, hidden):
        return hidden.tanh()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_notebook_that_left_gradients_off_still_trains(mode, tiny):
    plugins = [gptlab.Variant("ffn", "tanh", InThisFile)]
    expected = gptlab.train(**tiny, ffn="tanh", plugins=plugins)
    with mode():
        run = gptlab.train(**tiny, ffn="tanh", plugins=plugins)
        assert not torch.is_grad_enabled()
    assert (run.summary["val_loss"], run.record.leaks) == (expected.summary["val_loss"], [])
    (source,) = run.folder.rglob("definitions.py")
    assert "return hidden.tanh()" in source.read_text("utf-8")
