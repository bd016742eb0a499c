import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gptlab
from gptlab.storage import checkpoint
from gptlab.support import files
from helpers import ROOT, InterruptAt, outcome_of, prose, rows, zero_a_stretch

HARD = {"dropout": 0.1, "ffn": "moe", "optimizer": "muon", "grad_accum": 3, "log_every": 4}


def broken(settings, at=2, out="run"):
    with pytest.raises(KeyboardInterrupt, match=f"run-exp resume {out}"):
        gptlab.train(**settings, out=out, plugins=[InterruptAt(at)])


@pytest.mark.parametrize("machine", [{}, {"precision": "fp16"}, {"threads": 2}])
def test_resume_is_exact_from_every_step(machine, tiny):
    """Five updates an epoch, the last one short. Some stops fall inside a validation."""
    Path("a.txt").write_bytes(prose(210).encode())
    del tiny["steps"]
    given = tiny | HARD | machine | {"data": "a.txt", "epochs": 2}
    whole = gptlab.train(**given)
    assert whole.summary["steps"] == 10
    assert whole.summary["tokens"] < 10 * 12 * 16

    broken(given, at=1)
    for step in range(2, 11):
        with pytest.raises(KeyboardInterrupt):
            gptlab.resume("run", plugins=[InterruptAt(step)])
        assert gptlab.Run("run").summary["steps"] == step
    assert gptlab.resume("run").summary["status"] == "finished"
    assert outcome_of("run") == outcome_of(whole.folder)


def test_changed_data_is_refused_by_name_and_moved_data_can_be_pointed_to(tiny, cli):
    Path("diary").mkdir()
    for day in range(3):
        Path(f"diary/day{day}.txt").write_bytes(prose(100, day).encode())
    given = tiny | {"data": "diary", "tokenizer": "bpe"}
    whole = gptlab.train(**given)
    broken(given)
    shutil.copytree("diary", "moved")
    Path("diary/day1.txt").write_text("edited", encoding="utf-8")
    cli("resume", "run").refused("changed: day1.txt")
    shutil.rmtree("diary")
    cli("resume", "run").refused("does not exist", "--data")
    cli("resume", "run", data="moved").ok()
    assert outcome_of("run") == outcome_of(whole.folder)
    cli("eval", "run").ok()


def test_a_run_with_a_high_learning_rate_can_train_for_longer(tiny):
    gptlab.train(**tiny, lr=0.05, out="run")  # whose last learning rate is above the default peak
    settings = gptlab.train(init_from="run", steps=2).settings
    assert (settings["lr"], settings["min_lr"]) == (0.05, pytest.approx(0.005))


def test_a_folder_that_holds_a_run_is_never_overwritten(tiny, cli):
    broken(tiny)
    cli(**tiny, out="run").refused("run-exp resume run")
    cli("sample", "run").ok()
    cli("resume", "run", batch_size=2).refused("must stay 4")
    cli("resume", "run", batch_size=2, grad_accum=2).ok()
    before = outcome_of("run")
    assert "resume" not in cli(**tiny, out="run", seed=1).refused("never overwritten").err
    assert "already finished" in cli("resume", "run").ok().err
    assert outcome_of("run") == before


def test_a_second_resume_of_one_folder_is_refused(tiny, cli):
    broken(tiny)
    second = []

    class Meanwhile:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            second.append(cli("resume", "run"))
            return []

    assert gptlab.resume("run", plugins=[Meanwhile()]).summary["status"] == "finished"
    second[0].refused("in use by another process")


def edit(path, **changes):
    Path(path).write_text(
        json.dumps(json.loads(Path(path).read_text(encoding="utf-8")) | changes), encoding="utf-8"
    )


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "messages"),
    [
        (lambda: cut("run/checkpoint.safetensors"), ["checkpoint.safetensors is damaged"]),
        (lambda: zero_a_stretch("run/checkpoint.safetensors"), ["checkpoint.safet", "checksum"]),
        (lambda: cut("run/config.json"), ["config.json is damaged"]),
        (lambda: cut("run/vocabulary.json"), ["vocabulary.json is damaged"]),
        (lambda: edit("run/vocabulary.json", pattern="("), ["vocabulary.json is damaged"]),
        (lambda: edit("run/vocabulary.json", end_of_text=-1), ["vocabulary.json is damaged"]),
        (lambda: edit("run/config.json", format_version=2), ["config.json", "Upgrade"]),
        (lambda: edit("run/config.json", options=[]), ["config.json is damaged"]),
        (lambda: edit("run/config.json", options={"width": -1}), ["config.json", "--width"]),
        (lambda: Path("run/config.json").unlink(), ["not a run folder", "config.json"]),
    ],
)
def test_a_damaged_file_is_named(damage, messages, tiny, cli):
    broken(tiny)
    damage()
    for command in ("resume", "sample"):
        cli(command, "run").refused(*messages)


def test_a_run_starts_again_without_its_damaged_checkpoint_and_damaged_weights_are_named(tiny, cli):
    broken(tiny)
    zero_a_stretch("run/checkpoint.safetensors")
    cli("resume", "run").refused("delete it")
    Path("run/checkpoint.safetensors").unlink()
    assert outcome_of(gptlab.resume("run").folder) == outcome_of(gptlab.train(**tiny).folder)
    zero_a_stretch("run/model.safetensors")
    for command in (["eval", "run"], ["export", "run", "out"], ["--init-from", "run"]):
        cli(*command).refused("model.safetensors is damaged")


def test_any_tensor_has_a_checksum():
    odd = [torch.ones(1, 3)[:, 0], torch.ones(()).expand(1), torch.ones(0), torch.ones(2, 3).T]
    odd += [torch.tensor(True), torch.ones(3).bfloat16()]
    model = torch.nn.Module()
    for index, tensor in enumerate(odd):
        model.register_buffer(f"b{index}", tensor)
    checkpoint.save_weights(Path("weights"), model, step=0)
    torch.testing.assert_close(checkpoint.read_weights(Path("weights")), dict(model.state_dict()))


def test_ctrl_c_while_weights_are_read_does_not_call_them_damaged(tiny, cli, monkeypatch):
    def interrupted(storage, index, read=torch.UntypedStorage.__getitem__):
        if isinstance(index, int):  # as torch asks from C++, where any error becomes a ValueError
            signal.raise_signal(signal.SIGINT)
        return read(storage, index)

    broken(tiny)
    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", interrupted)
    outcome = cli("resume", "run")
    assert (outcome.code, "damaged" in outcome.err) == (130, False)


def test_a_save_waits_for_a_file_that_windows_holds(monkeypatch):
    def held_twice(path, target, refusals=[1, 1], replace=Path.replace):  # noqa: B006
        if refusals and refusals.pop():
            raise PermissionError
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", held_twice)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    files.write_record(Path("record.json"), {"a": 1})
    assert files.read_record(Path("record.json"))["a"] == 1


def edit_row(path, **changes):
    Path(path).write_text(json.dumps(rows(Path(path).parent)[0] | changes) + "\n", encoding="utf-8")


def edit_setting(path, **changes):
    edit(path, options=json.loads(Path(path).read_text(encoding="utf-8"))["options"] | changes)


def test_a_file_that_was_edited_by_hand_is_named_by_compare_and_resume(cli):
    run = next(ROOT.glob("tests/format-1/study/runs/rope*")).name
    for file, change, values in [
        (f"runs/{run}/summary.json", edit, {"val_loss": "low"}),
        (f"runs/{run}/summary.json", edit, {"val_loss": None}),
        (f"runs/{run}/summary.json", edit, {"val_loss": float("nan")}),
        (f"runs/{run}/summary.json", edit, {"status": "done"}),
        (f"runs/{run}/config.json", edit_setting, {"precision": []}),
        (f"runs/{run}/config.json", edit_setting, {"seed": "0"}),
        (f"runs/{run}/config.json", edit, {"options": {}}),
        (f"runs/{run}/metrics.jsonl", edit_row, {"train/loss": "low"}),
        (f"runs/{run}/metrics.jsonl", edit_row, {"step": None}),
        (f"runs/{run}/config.json", edit, {"versions": {}}),
        ("study.json", edit, {"comparisons": [{}]}),
        ("study.json", edit, {"comparisons": []}),
        ("plan.json", edit, {"options": {"seeds": "many"}}),
        ("plan.json", edit, {"flags": [{"width": "wide"}]}),
    ]:
        shutil.copytree(ROOT / "tests" / "format-1" / "study", "study", dirs_exist_ok=True)
        change(f"study/{file}", **values)
        cli("resume" if file == "plan.json" else "compare", "study").refused(Path(file).name)


@pytest.mark.parametrize("name", ["metrics.jsonl", ".lock", "wandb"])
def test_a_strangers_links_do_not_lead_our_writes_outside(name, tiny, cli):
    broken(tiny)
    Path("precious").write_text("mine", encoding="utf-8")
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to("../precious")
    cli("resume", "run").refused(name, "leads out")
    assert Path("precious").read_text(encoding="utf-8") == "mine"


def test_a_strangers_config_does_not_choose_where_we_write(tiny, cli):
    broken(tiny)
    edit(
        "run/config.json",
        name="../elsewhere",
        options=gptlab.Run("run").settings | {"out": "elsewhere"},
    )
    cli("resume", "run").ok()
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_the_first_format_still_samples_resumes_and_compares(cli):
    """These files were written by the first release. Never make them again."""
    shutil.copytree(ROOT / "tests" / "format-1", "old")
    expected = json.loads(Path("old/expected.json").read_text(encoding="utf-8"))
    sampled = cli("sample", "old/run", prompt="the ", temperature=0, max_tokens=12, json=True)
    assert sampled.json["text"] == expected["sample"]
    scored = cli("eval", "old/run", data="old/corpus.txt", json=True)
    assert scored.json["loss"] == pytest.approx(expected["checkpoint_loss"], abs=1e-5)
    summary = cli("resume", "old/run", data="old/corpus.txt", json=True).ok().json
    assert summary["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-3)
    assert [row["step"] for row in rows("old/run")] == expected["steps"]

    (row,) = cli("compare", "old/study", json=True).json["comparisons"]
    assert (row["arm"], row["delta"]) == ("rope", pytest.approx(expected["delta"]))
    (row,) = cli("resume", "old/study", data="old/corpus.txt", json=True).ok().json["comparisons"]
    assert row["delta"] == pytest.approx(expected["delta"], abs=1e-3)
    assert len(list(Path("old/study/runs").iterdir())) == 2


def test_runs_of_the_second_release_still_sample_score_and_resume(second_release, cli):
    """These files were written by 586c66b. Never make them again."""
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    sampled = cli("sample", "run", prompt="the", temperature=0, max_tokens=12, json=True)
    assert sampled.json["text"] == expected["sample"]
    for folder, loss in (("run", "val_loss"), ("interrupted", "checkpoint_loss")):
        assert cli("eval", folder, json=True).json["loss"] == pytest.approx(
            expected[loss], abs=1e-5
        )
    resumed = cli("resume", "interrupted", json=True).ok()
    assert "results may differ" not in resumed.err
    assert resumed.json["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-3)
    assert [row["step"] for row in rows("interrupted")] == expected["steps"]
    stored = json.loads(Path("study/study.json").read_text(encoding="utf-8"))["comparisons"]
    rescored = cli("eval", "study", plugin="silu.py", json=True).ok().json["comparisons"]
    for then, now in zip(stored, rescored, strict=True):
        assert now["deltas"] == pytest.approx(then["deltas"], abs=1e-5)


@pytest.mark.parametrize("name", ["sample.txt", "vocabulary.json", "config.json"])
def test_a_users_file_with_one_of_our_names_is_never_replaced(name, tiny, cli):
    Path(name).write_text("mine", encoding="utf-8")
    cli(**tiny, out=".").refused(name)
    cli("study", "baseline", "rope", **tiny, out=".").refused("neither empty")
    assert Path(name).read_text(encoding="utf-8") == "mine"


def test_a_resume_keeps_its_precision_and_remembers_what_it_changed(tiny):
    broken(tiny | {"precision": "bf16"})
    with pytest.raises(KeyboardInterrupt):
        gptlab.resume("run", batch_size=2, grad_accum=2, plugins=[InterruptAt(4)])
    settings = gptlab.resume(
        "run", device="cpu" if torch.accelerator.is_available() else "auto"
    ).settings
    assert [settings[key] for key in ("precision", "batch_size", "grad_accum")] == ["bf16", 2, 2]


def test_a_resume_returns_the_settings_that_it_ended_with(tiny):
    broken(tiny)
    assert gptlab.resume("run", batch_size=2, grad_accum=2).settings["grad_accum"] == 2
