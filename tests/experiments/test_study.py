import json
import math
import shlex
import shutil
import signal
import sys
from pathlib import Path

import lxml.html
import psutil
import pytest
import yaml

import gptlab
import gptlab_experiments
from gptlab_experiments import run_study
from gptlab_experiments.study.arms import redact_name
from gptlab_experiments.study.report.dashboard import build_workspace
from helpers import ROOT, finish, linux_only, outcome_of, process, rows, start, wait_for
from helpers.servers import Wandb


def runs_of(answer, table=0):
    return {
        arm["name"]: [gptlab.Run(run) for run in arm["runs"]]
        for arm in answer["tables"][table]["arms"]
    }


@pytest.mark.draws
def test_arms_flags_and_reuse(tiny, cli, trained):
    arms = ["baseline", "moe", "norm=rmsnorm,lr=0.004,betas=0.8,0.9", "placebo"]
    flags = tiny | {"lr": 0.002, "moe_experts": 4, "seeds": 2, "json": True}
    first = cli("study", *arms, **flags).ok()
    assert first.err.index("About") < first.err.index("[1/8]")
    answer, runs = first.json, runs_of(first.json)
    assert [(row["arm"], row["control"], row["seeds"]) for row in answer["comparisons"]] == [
        (arm, "baseline", 2) for arm in arms[1:]
    ]
    assert [runs[arm][0].settings["lr"] for arm in arms] == [0.002, 0.002, 0.004, 0.002]
    assert runs["moe"][0].settings["moe_experts"] == 4
    assert answer["comparisons"][2]["differences"] == {"init_salt": [0, 1]}
    assert all(answer["comparisons"][2]["deltas"])
    alone = gptlab.train(**tiny, lr=0.002, seed=1)
    assert outcome_of(runs["baseline"][1].folder) == outcome_of(alone.folder)
    folder = Path(answer["folder"])
    assert {path.stem for path in folder.glob("*.png")} == {
        *("delta", "intervals", "cost", "curves", "metrics", "experts")
    }

    existing = cli("compare", folder, json=True).json["comparisons"]
    assert sorted(row["ci"] for row in existing) == sorted(
        row["ci"] for row in answer["comparisons"]
    )
    trained.clear()
    assert cli("study", *arms, **flags).json == answer
    shutil.copytree(folder, "moved")
    assert cli("resume", "moved", json=True).json["comparisons"] == answer["comparisons"]
    assert not trained
    extended = cli("study", *arms, **flags | {"seeds": 3}).json
    assert len(trained) == 4
    assert "20% false positives" in extended["comparisons"][0]["caveats"][-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("baseline", "needs a control and an arm"),
        ("baseline rope pos=rope", "same config"),
        ("baseline rope --pos rope", "same config"),
        ("baseline baseline", "Two arms are called"),
        ("placebo rope", "cannot come first"),
        ("baseline roep", "Did you mean rope?"),
        ("baseline nrom=rmsnorm", "Did you mean --norm?"),
        ("baseline seed=1", "same --seed"),
        ("baseline moe-experts=2", "Add --ffn moe"),
        ("baseline rope --moe-experts 2", "no arm selects"),
        ("baseline rope --vary width=64", "two or more"),
        ("baseline rope --vary width=32,12", "must be even"),
        ("baseline lr=0.1 --tune-lr", "--tune-lr chooses"),
        ("baseline steps=99 --match tokens", "same config"),
        ("baseline layers=1 --vary size=tiny,mini", "Both --vary and an arm"),
        ("baseline rope --seeds 0", "above 0"),
        ("baseline rope --seeds many", "a whole number or auto"),
        ("baseline rope --seeds 3 --max-seeds 9", "--max-seeds bounds"),
        ("baseline rope --max-seeds 2", "at least 4"),
        ("baseline rope --minutes 0", "above 0"),
        ("baseline rope --split 100/0/0", "no validation split"),
        ("baseline rope --slurm cluster=nowhere", "--slurm"),
    ],
)
def test_a_bad_study_is_refused_before_any_work(words, message, tiny, cli):
    cli("study", *words.split(), **tiny).refused(message)
    assert not Path("runs").exists()


@pytest.mark.draws
@pytest.mark.long
def test_vary_repeats_the_comparison_or_compares_the_values(tiny, cli, trained):
    answer = run_study("baseline", "moe", vary="moe-experts=2,4", seeds=2, **tiny)
    assert [row["vary"] for row in answer["comparisons"]] == [
        {"moe-experts": 2},
        {"moe-experts": 4},
    ]
    assert len(trained) == 6  # the control is the same at both values
    assert Path(answer["folder"], "vary.png").exists()
    assert cli("compare", "runs", json=True).json["comparisons"] == json.loads(
        json.dumps(answer["comparisons"])
    )
    (row,) = run_study("baseline", vary="width=16,32", seeds=1, **tiny)["comparisons"]
    assert (row["control"], row["arm"], row["verdict"]) == ("width=16", "width=32", None)


@pytest.mark.long
def test_match_sets_steps_so_that_each_schedule_finishes(tiny, trained):
    tiny |= {"steps": 40, "eval_every": 99, "seeds": 1}
    arms = "baseline", "batch-size=8", "layers=4"
    for budget in ("tokens", "flops"):
        answer = run_study(*arms, match=budget, **tiny)
        last = [runs[0].metrics[-1] for runs in runs_of(answer).values()]
        assert [row[budget] for row in last] == pytest.approx([last[0][budget]] * 3, rel=0.02)
        assert len({row["train/lr"] for row in last}) == 1
        assert not any(f"--match {budget}" in str(row["caveats"]) for row in answer["comparisons"])
    timed = run_study(*arms[:2], match="time", **tiny)
    trained.clear()
    assert run_study(*arms[:2], match="time", **tiny) == timed
    assert not trained


@pytest.mark.draws
@pytest.mark.long
def test_tuning_extends_past_an_edge_and_confirms_on_fresh_seeds(tiny, cli, trained):
    answer = run_study("baseline", "swiglu", "placebo", tune_lr=True, lr=0.004, seeds=2, **tiny)
    runs = runs_of(answer)
    assert [search["arm"] for search in answer["tuning"]] == ["baseline", "swiglu"]
    for search in answer["tuning"]:
        rates, losses = zip(*search["points"], strict=True)
        assert rates == pytest.approx([0.002 * 2**power for power in range(len(rates))])
        assert len(rates) > 3
        assert rates[losses.index(min(losses))] == rates[-2]
        (arm,) = (arm for arm in answer["tables"][0]["arms"] if arm["name"] == search["arm"])
        by_rate = {}
        for run in map(gptlab.Run, arm["runs"] + arm["runs_at_other_rates"]):
            by_rate.setdefault(run.settings["lr"], []).append(run.summary["val_loss"])
        assert by_rate.keys() == {0.004, *rates[-3:]}
        assert search["lr"] == min(by_rate, key=lambda rate: sum(by_rate[rate]))
        settings = runs[search["arm"]][0].settings
        assert (settings["lr"], settings["min_lr"]) == pytest.approx(
            (search["lr"], search["lr"] / 10)
        )
    folders = map(gptlab.Run, Path(answer["folder"], "runs").iterdir())
    made = {
        (r.record.arm.split()[0], r.record.study_phase, r.settings["seed"], r.settings["lr"])
        for r in folders
    }
    assert {seed for _, phase, seed, _ in made if phase == "tuning"} == {10000}
    control, placebo = (
        {each[1:] for each in made if each[0] == name and each[2] < 2}
        for name in ("baseline", "placebo")
    )
    assert control == placebo
    trained.clear()
    (untuned,) = run_study("baseline", "swiglu", lr=0.004, seeds=2, **tiny)["comparisons"]
    assert answer["tuning"][1]["shared_delta"] == untuned["delta"]
    assert (
        f"untuned learning rate 0.004, {untuned['delta']:+.3f}"
        in answer["comparisons"][0]["sentence"]
    )
    assert not trained
    again = cli("compare", answer["folder"], margin=0.02, json=True).json["comparisons"]
    assert again == json.loads(json.dumps(answer["comparisons"]))
    rescored = cli("eval", answer["folder"], json=True).json["comparisons"]
    assert rescored[0]["ci"] == pytest.approx(again[0]["ci"], abs=1e-4)
    assert not any("untuned" in str(row["caveats"]) for row in answer["comparisons"])
    assert Path(answer["folder"], "tuning.png").exists()


def test_a_leak_stops_a_study_and_another_fault_stands_beside_the_verdict(tiny, trained):
    class Peeks(gptlab.FeedForward):
        def forward(self, x):
            return super().forward(x.roll(-1, 1))

    class Same(gptlab.FeedForward):
        pass

    plugins = [gptlab.Variant("ffn", "peeks", Peeks), gptlab.Variant("ffn", "same", Same)]
    with pytest.raises(gptlab.GptlabError, match="later tokens"):
        run_study("baseline", "ffn=peeks", plugins=plugins, **tiny)
    assert not trained
    first, second = (
        run_study("baseline", {"ffn": "same"}, plugins=plugins, seeds=1, **tiny) for _ in "12"
    )
    assert "same fails the check effect" in first["comparisons"][0]["caveats"][-1]
    assert trained == ["baseline, seed 0"]  # a class with no file runs in this process, uncached
    assert first["tables"][0]["arms"][1]["runs"] != second["tables"][0]["arms"][1]["runs"]


@pytest.mark.draws
def test_the_report_is_self_contained_and_names_stay_text(tiny, trained):
    name = "_<script>alert(1)</script> $\\oops$ ../猫"
    answer = run_study("baseline", gptlab.Experiment(name, pos="rope"), seeds=2, out="s", **tiny)
    page = lxml.html.fromstring(Path(answer["report"]).read_bytes())
    assert not page.xpath("//script | //link")
    assert name in page.xpath("//td/text()")
    assert [source[:22] for source in page.xpath("//@src")] == ["data:image/png;base64,"] * 5
    assert page.xpath("//pre/text()") == [answer["command"]]
    assert {run.folder.parent for run in runs_of(answer)[name]} == {Path("s/runs")}


CRASHES = """
import os, gptlab
def listen(event):
    if isinstance(event, gptlab.events.Started) and event.record["options"]["pos"] == "none":
        os._exit(9)
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.mark.long
def test_real_workers_log_one_group_and_one_failed_arm_loses_no_other(tiny):
    Path("crashes.py").write_text(CRASHES, encoding="utf-8")
    flags = tiny | {"plugin": "crashes.py", "seeds": 1, "jobs": 2, "json": True}
    with Wandb() as server:
        outcome = process("study", "baseline", "moe", "pos=none", **flags, env=server.env)
    moe, crashed = outcome.json["comparisons"]
    assert (outcome.code, outcome.json["failed_runs"]) == (1, 1)
    assert math.isfinite(moe["delta"])
    assert "failed at seed 0" in crashed["caveats"][0]
    assert len({run["groupName"] for run in server.runs.values()}) == 1
    ids = {run["jobType"]: id for id, run in server.runs.items()}
    assert server.history[ids["summary"]][0]["verdicts"]["nrows"] == 3

    final = server.summaries[ids["moe"]]
    with Wandb() as other:
        process("rope", task="copy", steps=2, eval_tokens=99, env=other.env).ok()
    (on_task,) = other.history.values()
    workspace = build_workspace("team", "gptlab")
    panels = [(each.name, panel) for each in workspace.sections[2:] for panel in each.panels]
    assert len(panels) > 10
    for section, panel in panels:
        if hasattr(panel, "y"):
            history = on_task if section == "Task" else server.history[ids["moe"]]
            assert any({panel.x, *panel.y} <= set(row) for row in history), panel
        else:
            assert set(panel.metrics) <= set(final), panel
    config = server.config(ids["moe"])
    assert config["study_phase"] == "main"
    assert config[workspace.runset_settings.groupby[0].name].startswith("moe (")


@pytest.mark.long
def test_the_dashboard_is_one_workspace_however_often_it_is_saved():
    with Wandb() as server:
        links = {process("dashboard", json=True, env=server.env).ok().json["url"] for _ in "12"}
    assert links == {f"{server.url}/team/gptlab?nw=gptlab"}
    (view,) = server.views.values()
    assert "val/loss" in view["spec"]
    assert all(f"^probe/{name}/" in view["spec"] for name in ("grad_norm", "attention_entropy"))
    assert '"shouldAutoGeneratePanels":true' in view["spec"].replace(" ", "")


@pytest.mark.slow
def test_without_an_account_the_dashboard_gathers_offline_runs(tiny, cli):
    cli("dashboard", wandb="offline").refused("no W&B runs")
    process("study", "baseline", "rope", **tiny, seeds=1, jobs=2, wandb="offline").ok()
    folder = cli("dashboard", wandb="offline", json=True).json["folder"]
    listed = process("leet", "runs", folder, command=[sys.executable, "-m", "wandb"]).ok().out
    assert all(f'"{name}"' in listed for name in ("baseline", "rope", "verdicts"))


def test_arm_names_keep_paths_from_wandb():
    assert "diary" not in redact_name("data=my diary/,lr=1,init-from=diary at field=diary")
    assert redact_name("norm=rmsnorm at width=64") == "norm=rmsnorm at width=64"


def test_the_sweep_file_drives_run_exp(tiny, cli):
    sweep = yaml.safe_load((ROOT / "docs" / "sweep.yaml").read_text("utf-8"))
    assert sweep["command"] == ["${env}", "run-exp", "${args}"]
    chosen = {
        key: spec.get("values", [spec.get("max")])[-1] for key, spec in sweep["parameters"].items()
    }
    cli(*(f"--{key}={value}" for key, value in chosen.items()), **tiny, out="run").ok()
    assert chosen.items() <= gptlab.Run("run").settings.items()
    assert sweep["metric"]["name"] in rows("run")[-1]


def under_way(count):
    logs = Path("s").glob("runs/*/metrics.jsonl")
    return sum(log.stat().st_size > 0 for log in logs) == count


@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGKILL", marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_stopped_study_leaves_no_process_and_resumes_its_runs(name, tiny, cli, trained):
    number = signal.Signals[name]
    tiny |= {"steps": 250, "eval_every": 250}
    study = start("study", "baseline", "rope", **tiny, seeds=1, jobs=2, out="s")
    wait_for(lambda: under_way(2))
    workers = psutil.Process(study.pid).children(recursive=True)
    study.send_signal(number)
    outcome = finish(study)
    if number == signal.SIGTERM:
        assert (outcome.code, "run-exp resume s" in outcome.err) == (130, True)
    assert len(workers) == 4  # two workers, and the fork that each has made
    assert not psutil.wait_procs(workers, timeout=0 if number == signal.SIGTERM else 60)[1]
    assert "interrupted" in {gptlab.Run(run).summary["status"] for run in Path("s/runs").iterdir()}
    resumed = cli("resume", "s", json=True).ok()
    assert "Resuming" in resumed.err
    assert outcome_of(runs_of(resumed.json)["rope"][0].folder) == outcome_of(
        gptlab.train(**tiny, pos="rope").folder
    )


def shown_command(answer):
    (command,) = lxml.html.fromstring(Path(answer["report"]).read_bytes()).xpath("//pre/text()")
    return command


@pytest.mark.long
def test_the_reports_command_repeats_an_amended_study(tiny, cli, trained):
    Path("my idea.py").write_text(
        "import gptlab\nexperiment = gptlab.Experiment('m', pos='rope')", encoding="utf-8"
    )
    arms = "baseline", "my idea.py", "betas=0.8,0.9"
    first = cli(
        "study", *arms, "--no-bias", "--field=None", **tiny, seeds=1, out="s", json=True
    ).json
    assert shown_command(cli("resume", "s", json=True).json) == first["command"]
    amended = cli("study", out="s", seeds=2, tokens=200, margin=0.3, json=True).ok().json
    program, *words = shlex.split(shown_command(amended))
    shutil.rmtree("s")
    assert program == "run-exp"
    assert cli(*words, json=True).ok().json["comparisons"] == [
        row | {"caveats": [c for c in row["caveats"] if "extended" not in c]}
        for row in amended["comparisons"]
    ]


@pytest.mark.long
def test_so_does_that_of_a_study_that_only_python_can_name(tiny, trained):
    run_study("rope", gptlab.Experiment("swiglu", ffn="relu2"), **tiny, seeds=1, out="s")
    amended = run_study(out="s", seeds=2)
    command = shown_command(amended)
    shutil.rmtree("s")
    names = {"gptlab_experiments": gptlab_experiments, "Experiment": gptlab.Experiment}
    (row,) = eval(command, names)["comparisons"]
    assert row["deltas"] == amended["comparisons"][0]["deltas"]
    assert row["differences"]["ffn"] == ["gelu", "relu2"]
