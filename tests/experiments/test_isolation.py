"""Each plugin runs its own helpers, and each trial only its own arm's plugins."""

import json
import sys
from pathlib import Path

import pytest

import gptlab
from gptlab.plugins import import_file, load_registry
from gptlab.support.source_code import has_side_effects
from gptlab_experiments import run_study
from gptlab_experiments.study.run_cache import OtherStudies
from helpers import process

IDEA = """
import importlib, importlib.util, pathlib, runpy, sys, gptlab
HERE = pathlib.Path(__file__).parent
{load}
class Mine(gptlab.FeedForward):
    def activate(self, hidden):
        return {scale} * hidden.relu()
variant = gptlab.Variant("ffn", {name!r}, Mine)
experiment = gptlab.Experiment({name!r}, ffn={name!r}, plugins=[variant])
"""
FROM_ITS_PATH = """
spec = importlib.util.spec_from_file_location("helper", HERE / "lib/helper.py")
helper = importlib.util.module_from_spec(spec)
spec.loader.exec_module(helper)
"""
ON_THE_PATH = "sys.path.insert(0, str(HERE / 'lib'))"
WAYS_TO_LOAD = {
    "import": ("helper.py", "import helper"),
    "importlib": ("helper.py", "helper = importlib.import_module('helper')"),
    "namespace": ("lib/helper.py", "from lib import helper"),
    "sys.path": ("lib/helper.py", f"{ON_THE_PATH}\nimport helper"),
    "spec": ("lib/helper.py", FROM_ITS_PATH),
}


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path).resolve()


def write_idea(name, way, scale):
    file, load = WAYS_TO_LOAD[way]
    write(f"{name}/{file}", f"SCALE = {scale}")
    return write(f"{name}/idea.py", IDEA.format(name=name, load=load, scale="helper.SCALE"))


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_each_plugin_imports_its_own_helper_and_sees_an_edit_at_once(way):
    def scales():
        return [import_file(file)[0].helper.SCALE for file in files]

    files = [write_idea("v1", way, 1), write_idea("v2", way, 2)]
    assert scales() == [1, 2]
    write_idea("v1", way, 3)
    assert scales() == [3, 2]


def test_the_programs_own_module_and_a_library_keep_their_names(monkeypatch):
    monkeypatch.syspath_prepend(write("helper.py", "SCALE = 0").parent)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    own = __import__("helper")
    write("v1/colorsys.py", "raise SystemExit")
    idea = write_idea("v1", "import", 1)
    write(idea, f"import colorsys\n{idea.read_text('utf-8')}")
    assert import_file(idea)[0].helper.SCALE == 1
    assert sys.modules.pop("helper") is own


def test_two_plugins_that_import_one_file_share_it():
    write("common.py", "import gptlab\nMINE = gptlab.Variant('ffn', 'mine', lambda spec: None)")
    source = "import gptlab, common\nexperiment = gptlab.Experiment('x', plugins=[common.MINE])"
    files = [write("a.py", source), write("b.py", source)]
    assert ("ffn", "mine") in load_registry(files)
    assert import_file(files[0])[0].common is import_file(files[1])[0].common


@pytest.mark.parametrize("way", [*list(WAYS_TO_LOAD)[1:], "in forward"])
@pytest.mark.long
def test_an_edit_to_any_module_that_was_loaded_retrains(way, tiny, trained):
    def delta(scale):
        if way in WAYS_TO_LOAD:
            write_idea("mine", way, scale)
        else:
            write("mine/lib/lazy.py", f"SCALE = {scale}" + " " * scale)
            lazily = "importlib.import_module('lazy').SCALE"
            write("mine/idea.py", IDEA.format(name="mine", load=ON_THE_PATH, scale=lazily))
        trained.clear()
        (row,) = run_study("baseline", "mine/idea.py", **tiny, seeds=1)["comparisons"]
        return row["delta"], len(trained)

    (first, _), (second, retrained) = delta(1), delta(9)
    assert (second != first, retrained) == (True, 1)
    assert [delta(9), delta(1)] == [(second, 0), (first, 0)]


@pytest.mark.parametrize(
    ("source", "acts"),
    [
        ("'Doc.'\nimport os\nA, B = os.getcwd(), {}\nclass C:\n    def f(self): self.x = 1", False),
        ("if __name__ == '__main__':\n    main()", False),
        ("gptlab.FeedForward.activate = f", True),
        ("TABLE['a'] += 1", True),
        ("try:\n    torch.set_default_dtype(torch.float64)\nfinally:\n    pass", True),
    ],
)
def test_a_file_that_only_defines_names_has_no_side_effects(source, acts):
    assert has_side_effects(source.encode()) == acts


PATCHES = """
import gptlab
gptlab.FeedForward.activate = lambda self, hidden: 90 * hidden.tanh()
experiment = gptlab.Experiment("patched", norm="rmsnorm")
"""


@pytest.mark.long
def test_a_patch_reaches_only_its_own_arm(tiny, cli, trained):
    write("patch.py", PATCHES)
    alone = {
        name: gptlab.train(**tiny, norm=name).summary["val_loss"]
        for name in ("layernorm", "rmsnorm")
    }
    patched = process("patch.py", **tiny, json=True, out="patched").ok().json["val_loss"]
    assert patched != alone["rmsnorm"]

    study = process("study", "baseline", "patch.py", **tiny, seeds=1, out="runs/s", json=True)
    assert [arm["val_loss"] for arm in study.ok().json["tables"][0]["arms"]] == [
        alone["layernorm"],
        patched,
    ]
    later = cli("study", "baseline", "rmsnorm", **tiny, seeds=1, json=True).ok().json
    assert [arm["val_loss"] for arm in later["tables"][0]["arms"]] == list(alone.values())
    assert trained == ["rmsnorm, seed 0"]

    cli("resume", "runs/s").refused("--plugin with the path of patch.py")
    assert "patch.py ran its own statements" in cli("eval", "patched").ok().err
    (row,) = process("eval", "runs/s", plugin="patch.py", json=True).ok().json["comparisons"]
    assert (row["delta"], "with patch.py imported" in row["sentence"]) == (None, True)


LISTENS = """
import gptlab
def listen(event):
    if isinstance(event, gptlab.events.Started):
        with open({log!r}, "a") as log:
            print(event.record["arm"], file=log)
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.mark.long
def test_an_arms_listener_is_its_own_and_a_plugins_is_for_all(tiny, cli, trained):
    write("all.py", LISTENS.format(log="all.log"))
    write(
        "own.py",
        LISTENS.format(log="own.log") + "experiment = gptlab.Experiment('own', pos='rope')",
    )
    cli("study", "baseline", "own.py", "gqa", "--factorial", plugin="all.py", **tiny, seeds=1).ok()
    assert Path("all.log").read_text("utf-8").splitlines() == [
        "baseline",
        "own",
        "gqa",
        "own + gqa",
    ]
    assert Path("own.log").read_text("utf-8").splitlines() == ["own", "own + gqa"]
    trained.clear()
    cli("study", "baseline", "rope", **tiny, seeds=1).ok()
    assert trained == ["rope, seed 0"]


@pytest.mark.long
def test_a_file_of_settings_reuses_the_runs_that_have_them(tiny, cli, trained):
    write("best.py", "import gptlab\nexperiment = gptlab.Experiment('best', pos='rope')")
    cli("study", "baseline", "rope", **tiny, seeds=1).ok()
    trained.clear()
    cli("study", "baseline", "best.py", **tiny, seeds=1).ok()
    assert not trained


HOOKS = """
import gptlab, torch
def scale(module, args, output):
    return 90 * output if isinstance(module, gptlab.FeedForward) else None
handle = torch.nn.modules.module.register_module_forward_hook(scale)
experiment = gptlab.Experiment("hooked", norm="rmsnorm")
"""


@pytest.mark.long
def test_a_patch_that_looks_like_an_assignment_reaches_its_arm(tiny, cli):
    write("hooks.py", HOOKS)
    alone = process("hooks.py", **tiny, json=True).ok().json["val_loss"]
    study = process("study", "baseline", "hooks.py", **tiny, seeds=1, json=True, out="s").ok()
    assert study.json["tables"][0]["arms"][1]["val_loss"] == alone
    cli("resume", "s").refused("hooks.py")


@pytest.mark.long
def test_a_module_that_appears_and_a_file_that_it_reads_count(tiny):
    load = "sys.path.insert(0, f'{HERE}/../lib')\ntry:\n    from local import SCALE\n"
    load += "except ImportError:\n    SCALE = 1"
    write("mine/idea.py", IDEA.format(name="mine", load=load, scale="SCALE"))

    def study():
        process("study", "baseline", "mine/idea.py", **tiny, seeds=1, out="s").ok()
        return len(list(Path("s/runs").glob("mine-*")))

    assert study() == 1
    write("lib/local.py", "SCALE = int(open(__file__ + '.txt').read())")
    write("lib/local.py.txt", "5")
    assert study() == 2
    write("lib/local.py.txt", "9")
    assert study() == 3


def test_an_import_inside_a_method_finds_its_own_helper(tiny, unchecked):
    def loss(name, scale):
        write(f"{name}/lib/late.py", f"SCALE = {scale}")
        source = IDEA.format(name=name, load=ON_THE_PATH, scale="__import__('late').SCALE")
        run = gptlab.train(**tiny, ffn=name, plugins=[write(f"{name}/idea.py", source)])
        return run.summary["val_loss"]

    first, second = loss("v1", 1), loss("v2", 90)
    assert loss("v1", 1) == first != second


def test_a_released_study_with_a_file_of_side_effects_is_not_trained_again(
    second_release, cli, trained
):
    write("watch.py", LISTENS.format(log="log") + "print(end='')")
    outcome = cli("resume", "study", "--plugin=silu.py", "--plugin=watch.py").ok()
    assert (trained, "watch.py imported in every arm" in outcome.err) == ([], True)


def test_a_released_study_whose_arm_had_side_effects_lends_no_runs(second_release):
    Path("runs").mkdir()
    Path("study").rename("runs/study")
    assert OtherStudies(Path("runs/new"))._studies
    plan = json.loads(Path("runs/study/plan.json").read_bytes())
    plan["arms"][1]["file"] = str(write("patch.py", PATCHES))
    write("runs/study/plan.json", json.dumps(plan))
    assert not OtherStudies(Path("runs/new"))._studies
