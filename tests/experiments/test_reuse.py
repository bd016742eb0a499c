"""A study keeps every run that still holds, and no other."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import gptlab
from gptlab.plugins import provenance
from gptlab_experiments import run_study
from helpers import EXAMPLES, ROOT, process, prose


def stored(folder):
    return json.loads(Path(folder, "study.json").read_text(encoding="utf-8"))


def as_released(results):
    """Return a study's JSON without the keys that are newer than both releases."""
    newer = {"interval", "lr", "control_lr", "tuned", "trainable_params"}

    def without_newer(entry):
        is_result = "caveats" in entry or "runs" in entry or "title" in entry
        return {key: value for key, value in entry.items() if not (is_result and key in newer)}

    return json.loads(json.dumps(results), object_hook=without_newer)


@pytest.mark.parametrize("folder", ["study", "extended-study"])
def test_a_finished_study_of_the_first_release_trains_nothing(folder, old, cli, trained):
    before = numbers(stored(folder)["comparisons"])
    for _ in range(2):
        resumed = cli("resume", folder, plugin="mixed.py", json=True).ok()
        assert numbers(as_released(resumed.json["comparisons"])) == before
    repeated = cli(*shlex.split(stored(folder)["command"])[1:], json=True)
    assert numbers(as_released(repeated.json["comparisons"])) == before
    assert not trained


@pytest.mark.long
def test_a_study_of_the_first_release_trains_only_what_is_new_or_edited(old, cli, trained):
    flags = {"out": "extended-study", "plugin": "mixed.py", "seeds": 4, "json": True}
    (row,) = cli("study", **flags).ok().json["comparisons"]
    assert trained == ["baseline, seed 3", "ffn=mixed, seed 3"]
    assert row["differences"]["steps"] == [10, 7]  # as it was timed then
    assert "extended from 2 to 4" in row["caveats"][-1]
    trained.clear()
    Path("mixed.py").write_text(
        Path("mixed.py").read_text(encoding="utf-8").replace('"moe"', '"swiglu"'), encoding="utf-8"
    )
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


@pytest.fixture
def retrained(copy_of_gptlab):
    """Resume the study in s/ with the copy, and return the arms that it trained again."""

    def resume(*flags):
        before = set(Path("s/runs").iterdir())
        process("resume", "s", *flags, env=copy_of_gptlab).ok()
        new = set(Path("s/runs").iterdir()) - before
        return sorted(path.name.partition("-")[0] for path in new)

    return resume


def refactor_the_copy():
    """Reword messages and comments, and add flags to the core, derived or not."""
    edit("core/gptlab/listeners/terminal.py", "15.0", "16.0")
    edit("core/gptlab/training/loop.py", "Saved at step", "Wrote a checkpoint at step")
    edit("core/gptlab/model/gpt.py", '"""The whole model', '"""All of the model')
    edit("variants/gptlab_variants/rope.py", "# bf16 cannot", "# Half precision cannot")
    edit("variants/gptlab_variants/rope.py", "GptlabError(", 'GptlabError("Sorry. "')
    flags = """
    unused: float = setting(0.5, "Unused.")
    derived: int | None = setting(None, "Derived.", derive=lambda s: 2 * s.width)
    init_salt:"""
    edit("core/gptlab/config/schema.py", "\n    init_salt:", flags)


@pytest.mark.long
def test_only_code_that_affects_an_arms_numbers_retrains_it(tiny, cli, trained, retrained):
    cli("study", "baseline", "rope", **tiny, seeds=1, out="s").ok()
    refactor_the_copy()
    edit("variants/gptlab_variants/muon.py", "3.4445", "3.4")
    assert retrained() == []
    edit("variants/gptlab_variants/rope.py", "-torch.arange", "-0.5 * torch.arange")
    assert retrained() == ["rope"]
    assert "pos=rope" in cli("compare", *Path("s/runs").iterdir(), control="rope").out
    edit("core/gptlab/model/fast.py", 'approximate="tanh"', 'approximate="none"')
    assert retrained() == ["baseline", "rope"]


@pytest.mark.long
def test_a_default_that_is_edited_in_a_clone_retrains(tiny, cli, trained, retrained):
    cli("study", "baseline", "rope", **tiny, seeds=1, out="s").ok()
    edit(
        "core/gptlab/config/schema.py",
        "weight_decay: float = setting(0.1",
        "weight_decay: float = setting(0.2",
    )
    assert retrained() == ["baseline", "rope"]


@pytest.mark.long
def test_a_new_flag_keeps_timed_steps_and_the_runs_of_other_studies(tiny, cli, copy_of_gptlab):
    words = "study", "baseline", "rope", "--match=time", "--seeds=1"
    first = cli(*words, **tiny, out="runs/first", json=True).ok().json
    refactor_the_copy()
    again = process(*words, **tiny, out="runs/first", json=True, env=copy_of_gptlab).ok()
    assert again.json["tables"] == first["tables"]
    other = process("study", "baseline", "gqa", **tiny, seeds=1, env=copy_of_gptlab).ok()
    assert "Trained 1 runs and reused 1" in other.err


def test_a_finished_study_of_the_second_release_trains_nothing(second_release, cli, trained):
    before = stored("study")
    for _ in range(2):
        after = as_released(cli("resume", "study", plugin="silu.py", json=True).ok().json)
        assert {row.pop("forecast")["call"] for row in after["comparisons"]} == {"not-covered"}
        for key in ("comparisons", "trends"):
            assert numbers(after[key]) == numbers(before[key])
        assert after["tables"] == before["tables"]
    assert not trained


def numbers(rows):
    """Each row without its wording, though with as many caveats."""
    return [row | {"sentence": None, "caveats": len(row["caveats"])} for row in rows]


def test_a_study_of_the_second_release_lends_its_runs_and_takes_new_ones(
    second_release, cli, trained
):
    command = shlex.split(stored("study")["command"])[1:-2]
    Path("runs").mkdir()
    shutil.move("study", "runs/study")
    cli(*command, out="runs/other").ok()
    assert not trained
    rows = cli("study", out="runs/study", plugin="silu.py", seeds=6, json=True).json["comparisons"]
    assert {label.rpartition(" ")[2] for label in trained} == {"5"}
    caveats = "\n".join(rows[0]["caveats"])
    assert "--seeds auto" in caveats  # it remembers how the question was first answered
    assert "source" not in caveats


@pytest.mark.long
def test_editing_gelu_retrains_a_study_of_the_first_release(old, retrained):
    shutil.move("study", "s")
    refactor_the_copy()
    assert retrained() == []
    edit("core/gptlab/model/fast.py", 'approximate="tanh"', 'approximate="none"')
    assert retrained() == ["baseline", "rope"]


def test_a_file_that_a_plugin_of_the_first_release_reads_counts_from_its_first_resume(
    old, cli, trained
):
    flags = {"out": "extended-study", "plugin": "mixed.py", "seeds": 1}
    cli("study", **flags).ok()
    Path("mixed.json").write_text("[0, 1]", encoding="utf-8")
    cli("study", **flags).ok()
    assert trained == ["ffn=mixed, seed 0"]


def test_the_interval_of_validation_counts_only_where_it_is_given_or_picks_the_weights(
    tiny, cli, trained
):
    def trains(**flags):
        trained.clear()
        settings = {key: value for key, value in tiny.items() if key != "eval_every"}
        cli("study", "baseline", "rope", **settings, **flags, seeds=1, out="s").ok()
        return bool(trained)

    assert [trains(eval_every=6), trains(), trains(eval_every=2)] == [True, False, True]
    assert [trains(keep="best", eval_every=6), trains(keep="best")] == [True, True]


EDITS = """
import pathlib, gptlab
def listen(event):
    if isinstance(event, gptlab.events.Ended):
        with pathlib.Path({path!r}).open("a") as file:
            file.write({text!r})
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.mark.long
def test_a_plugin_edited_during_a_study_fails_its_runs(tiny, cli):
    shutil.copy(EXAMPLES / "gated.py", "gated.py")
    Path("edits.py").write_text(EDITS.format(path="gated.py", text="# edited"), encoding="utf-8")
    words = "study", "baseline", "attn=gated", "--plugin=gated.py", "--plugin=edits.py"
    outcome = cli(*words, **tiny, seeds=1, jobs=1, json=True)
    assert (outcome.code, outcome.json["failed_runs"]) == (1, 1)
    assert "attn=gated changed" in outcome.err


@pytest.mark.long
def test_an_edited_plugin_or_corpus_is_never_served_from_the_cache(tiny, cli, trained):
    source = (EXAMPLES / "gated.py").read_text("utf-8")
    Path("gated.py").write_text(f"{source}\nimport my_gate_helper\n", encoding="utf-8")
    Path("my_gate_helper.py").write_text("", encoding="utf-8")
    shutil.copy(tiny["data"], "text.txt")

    def run_again():
        trained.clear()
        flags = tiny | {"data": "text.txt", "plugin": "gated.py", "seeds": 1}
        cli("study", "baseline", "attn=gated", **flags).ok()
        return [label.partition(",")[0] for label in trained]

    assert run_again() == ["baseline", "attn=gated"]
    Path("my_gate_helper.py").write_text("EDITED = True", encoding="utf-8")
    assert run_again() == ["attn=gated"]
    Path("gated.py").write_text(source.replace("2 * self", "3 * self"), encoding="utf-8")
    assert run_again() == ["attn=gated"]
    Path("text.txt").write_bytes(Path("text.txt").read_bytes() + b"!")
    assert run_again() == ["baseline", "attn=gated"]


@pytest.mark.long
def test_text_replaced_during_a_study_is_neither_pooled_nor_reused(tiny, cli, trained):
    shutil.copy(tiny["data"], "text.txt")
    words, flags = (
        ("study", "baseline", "rope"),
        tiny | {"data": "text.txt", "seeds": 2, "json": True},
    )
    (truth,) = cli(*words, **flags, out="undisturbed").ok().json["comparisons"]

    Path("edits.py").write_text(
        EDITS.format(path="text.txt", text="More text. " * 99), encoding="utf-8"
    )
    outcome = cli(*words, **flags, plugin="edits.py", out="s")
    assert (outcome.code, outcome.json["failed_runs"]) == (1, 3)
    assert outcome.json["comparisons"][0]["delta"] is None
    assert "text changed after the run was planned" in outcome.err

    shutil.copy(tiny["data"], "text.txt")
    trained.clear()
    assert cli(*words, **flags, out="s").ok().json["comparisons"] == [truth]
    assert len(trained) == 3


def test_weights_replaced_during_a_study_fail_its_runs(tiny):
    folders = [gptlab.train(**tiny, seed=seed).folder for seed in (0, 1)]

    class Replaces:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            shutil.copy(folders[1] / "model.safetensors", folders[0])
            return []

    answer = run_study(
        "baseline", "rope", **tiny, init_from=folders[0], seeds=1, plugins=[Replaces()]
    )
    assert answer["failed_runs"] == 1


def test_a_run_that_the_first_release_trained_on_other_text_is_not_used(old, cli, trained):
    (mislaid,) = Path("extended-study/runs").glob("baseline-s1-*/config.json")
    edit(mislaid, json.loads(mislaid.read_text("utf-8"))["data"]["fingerprint"], "0" * 16)
    (row,) = cli("compare", "extended-study", json=True).json["comparisons"]
    assert (row["verdict"], "text changed" in row["sentence"]) == (None, True)
    cli("resume", "extended-study", plugin="mixed.py").ok()
    assert trained == ["baseline, seed 1"]


READS = """
import json, pathlib, gptlab
def read():
    return json.loads(pathlib.Path(__file__).with_suffix(".json").read_text("utf-8"))
{at_import}
class Scaled(gptlab.FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.scale = {when_built}
        with open("built.log", "a+") as log:
            log.write("built")
    def activate(self, hidden):
        return self.scale * hidden.relu()
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "scaled", Scaled)]
"""


@pytest.mark.parametrize(("at_import", "when_built"), [("SCALE = read()", "SCALE"), ("", "read()")])
@pytest.mark.long
def test_an_edit_to_a_file_that_a_plugin_reads_retrains_its_arm(
    at_import, when_built, tiny, trained
):
    Path("scaled.py").write_text(
        READS.format(at_import=at_import, when_built=when_built), encoding="utf-8"
    )

    def delta(scale):
        Path("scaled.json").write_text(str(scale), encoding="utf-8")
        trained.clear()
        answer = run_study("baseline", "ffn=scaled", **tiny, seeds=1, plugins=["scaled.py"])
        return answer["comparisons"][0]["delta"], len(trained)

    (first, _), second = delta(1), delta(9)
    assert second[0] != first
    assert second[1] == 1
    assert delta(1) == (first, 0)


@pytest.mark.long
def test_reuse_says_what_is_not_tracked_and_fresh_trains_again(tiny, cli, trained):
    words, flags = ("study", "baseline", "rope"), tiny | {"seeds": 1, "json": True}
    first = cli(*words, **flags).ok()
    assert "--fresh" not in first.err
    again = cli(*words, **flags).ok().err
    assert all(phrase in again for phrase in ("Reusing 2", "environment variables", "--fresh"))
    fresh = cli(*words, **flags, fresh=True).ok().json
    assert (len(trained), fresh["folder"]) == (4, first.json["folder"])
    assert fresh["tables"][0]["arms"][0]["runs"] != first.json["tables"][0]["arms"][0]["runs"]
    for later in (cli("resume", fresh["folder"], json=True), cli(*words, **flags)):
        assert later.json["tables"] == fresh["tables"]
    assert len(trained) == 4


def test_a_resume_never_makes_a_study_another_one(tiny, cli, trained):
    shutil.copy(tiny["data"], "text.txt")
    Path("other.txt").write_text(prose(900, seed=4), encoding="utf-8")
    cli("study", "baseline", "rope", **tiny | {"data": "text.txt"}, seeds=1, out="s").ok()
    answer, plan = stored("s"), Path("s/plan.json").read_bytes()
    trained.clear()
    cli("resume", "s", batch_size=2).refused("must stay 4")
    cli("resume", "s", grad_accum=2).refused("must stay 4")
    cli("resume", "s", data="other.txt").refused("text has changed")
    shutil.copy("other.txt", "text.txt")
    cli("resume", "s").refused("text has changed", "--data")
    assert (stored("s"), Path("s/plan.json").read_bytes()) == (answer, plan)

    cli("resume", "s", data=tiny["data"], threads=1, checkpoint_every=1).ok()
    for flags in ({"batch_size": 2, "grad_accum": 2}, {"precision": "bf16"}):
        assert "already finished" in cli("resume", "s", **flags).ok().err
    assert (stored("s")["comparisons"], trained) == (answer["comparisons"], [])


@pytest.mark.long
def test_an_unfinished_study_takes_another_precision_only_at_no_loss(tiny, cli, trained):
    cli("study", "baseline", "rope", **tiny, seeds=1, out="s").ok()
    baseline, rope = sorted(Path("s/runs").iterdir())
    shutil.rmtree(rope)
    Path("s/study.json").unlink()
    refusal = cli("resume", "s", precision="bf16").refused("--precision", "trained again")
    shutil.copytree("s", "retrained")
    assert "run-exp study --out s" in refusal.err
    cli("study", out="retrained", precision="bf16").ok()
    shutil.rmtree(baseline)
    (runs, _) = cli("resume", "s", precision="bf16", json=True).ok().json["tables"][0]["arms"]
    assert gptlab.Run(runs["runs"][0]).settings["precision"] == "bf16"


def test_new_runs_join_the_first_releases_in_one_arm(old, cli):
    runs = sorted(Path("extended-study/runs").iterdir())
    for stored_run in runs[::3]:
        settings = gptlab.Run(stored_run).settings | {"seed": 3}
        runs.append(gptlab.train(**settings, plugins=["mixed.py"]).folder)
    (row,) = cli("compare", *runs, json=True).json["comparisons"]
    assert (row["arm"], row["seeds"]) == ("mixed", 4)


def test_another_torch_retrains_the_first_releases_runs_too(old, cli, trained, monkeypatch):
    assert "The first release trained" in cli("resume", "study").ok().err
    monkeypatch.setattr(provenance, "_version", lambda name: "99" if name == "torch" else "0.1.0")
    cli("resume", "study").ok()
    assert len(trained) == 2


@pytest.mark.long
def test_a_variant_that_was_added_to_the_first_release_must_still_be_the_same(old, copy_of_gptlab):
    for path in Path("study").rglob("*.json"):
        path.write_text(
            path.read_text("utf-8")
            .replace('"rope"\n', '"mine"\n')
            .replace('"pos": "rope"', '"pos": "mine"')
        )
    shutil.copy("variants/gptlab_variants/rope.py", "variants/gptlab_variants/mine.py")
    edit("variants/gptlab_variants/mine.py", '"pos", "rope"', '"pos", "mine"')
    (row,) = process("compare", "study", json=True, env=copy_of_gptlab).ok().json["comparisons"]
    assert "could not be checked for leaks" in row["caveats"][-1]


def test_a_study_says_which_input_made_it_train_again(tiny, cli, trained):
    shutil.copy(tiny["data"], "text.txt")
    flags = tiny | {"data": "text.txt", "seeds": 1}
    assert "Changed since" not in cli("study", "baseline", "rope", **flags).ok().err
    edit("text.txt", "end.", "The end.")
    assert "rope was last trained: text." in cli("study", "baseline", "rope", **flags).ok().err


@pytest.mark.long
def test_under_keep_best_a_studys_extra_runs_validate_as_its_own_do(tiny, trained, unchecked):
    del tiny["eval_every"]
    tiny |= {"keep": "best", "steps": 8, "seeds": 1, "multiplier": True}
    (group,) = run_study("baseline", "steps=16", **tiny)["tables"]
    assert len(trained) == 5  # steps=16 is one of the control's budgets too
    intervals = [gptlab.Run(each["runs"][0]).settings["eval_every"] for each in group["budgets"]]
    assert intervals == [1, 1, 4, 8]


@pytest.mark.long
def test_keep_best_works_under_a_protocol(tiny, cli, trained, unchecked):
    Path("lab.py").write_text(
        "import gptlab\nprotocol = gptlab.Experiment('lab', lr=0.03)", "utf-8"
    )
    Path("short.txt").write_text(prose(60), encoding="utf-8")
    del tiny["eval_every"]
    tiny |= {"data": "short.txt", "steps": 120, "keep": "best"}
    alone = gptlab.train(**tiny, lr=0.03).summary
    assert alone["best_step"] < alone["steps"]
    results = cli("study", "baseline", "keep=last", "--json", **tiny, protocol="lab.py", seeds=1)
    best, last = results.ok().json["tables"][0]["arms"]
    assert best["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-4)
    assert last["val_loss"] > best["val_loss"] + 0.01


def test_a_control_from_before_an_option_and_a_minor_version_is_reused_silently(tiny, cli, trained):
    flags = tiny | {"optimizer": "muon", "seeds": 1, "out": "s", "json": True}
    before = cli("study", "baseline", "placebo", **flags).ok().json
    path = Path(before["tables"][0]["arms"][0]["runs"][0], "config.json")
    record = json.loads(path.read_bytes()) | {"source": "v1"}
    del record["options"]["muon_adam_lr_scale"], record["options"]["init_std"]
    path.write_text(json.dumps(record), encoding="utf-8")
    assert cli("resume", "s", json=True).ok().json["comparisons"] == before["comparisons"]
    assert len(trained) == 2
