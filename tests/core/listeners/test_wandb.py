"""The real client, offline and against a stand-in on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

import gptlab
from gptlab.listeners import wandb as listener
from gptlab.support import shell_quote
from helpers import EXAMPLES, IDEAS, RUN_EXP, InterruptAt, finish, process, rows, wait_for, words_of
from helpers.servers import Wandb

MARKER = "zebrafinch"
RUN = "my run"
STALLS = """
import os, pathlib, time, gptlab
def listen(event):
    if isinstance(event, gptlab.events.Stepped) and event.step == int(os.environ.get("STALL", 0)):
        pathlib.Path("stalled").touch()
        time.sleep(900)
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""
slow = pytest.mark.slow


def leet(*words):
    command = [sys.executable, "-m", "wandb", "leet", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def own_keys(history):
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in history]


@pytest.fixture
def connect(monkeypatch):
    """Point this process's client at a stand-in, which saves importing torch in another."""
    import wandb

    def connect(server):
        wandb.teardown()
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)

    before = dict(os.environ)
    yield connect
    wandb.teardown()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.fixture
def server(connect):
    with Wandb() as server:
        connect(server)
        yield server


def upload(told, server):
    """Paste the last command that was printed into a shell."""
    assert "wandb sync " in told
    words = told.rpartition("wandb sync ")[2].splitlines()[0]
    command = f"{shell_quote(sys.executable)} -m wandb sync {words}"
    env = os.environ | server.env | {"WANDB_SILENT": "false"}
    done = subprocess.run(
        command, shell=True, env=env, capture_output=True, check=True, timeout=900
    )
    assert b"ERROR" not in done.stderr


def steps_of(history):
    return [row["step"] for row in history]


def kill(words, flags, step, once):
    """As a scheduler does: the client's own process dies too, with what it has not written."""
    Path("stalls.py").write_text(STALLS, encoding="utf-8")
    env = os.environ | {"STALL": str(step), "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1"}
    env.pop("WANDB_SERVICE", None)  # or it would share this process's client, which lives on
    child = subprocess.Popen([*RUN_EXP, *words_of([*words, "--plugin=stalls.py"], flags)], env=env)
    try:
        wait_for(lambda: Path("stalled").exists() and once())
        tasks = Path(f"/proc/{child.pid}/task").glob("*/children")
        for pid in [int(pid) for task in tasks for pid in task.read_text("utf-8").split()]:
            os.kill(pid, signal.SIGKILL)
    finally:
        child.kill()
        finish(child)
    Path("stalled").unlink()


def test_without_an_account_it_logs_offline_and_says_how_to_go_on(tiny, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    del tiny["data"]
    outcome = process(**tiny, max_documents=3, eval_tokens=99, out="run", json=True).ok()
    assert "standard-library" in outcome.err
    assert f"wandb sync {Path('run/wandb')}\n" in outcome.err
    logged = leet("summary", "run/wandb")
    assert logged["summary"]["val/loss"] == outcome.json["val_loss"]
    assert logged["summary"]["sample"] == Path("run/sample.txt").read_bytes().decode()
    assert list(Path("run/wandb").rglob("samples*.html"))


@pytest.mark.long
def test_disabled_does_not_import_wandb(tiny):
    script = "import sys; from gptlab_experiments.cli.dispatch import main\n"
    script += "main(sys.argv[1:]); print(*sys.modules)"
    outcome = process(command=[sys.executable, "-c", script], wandb="disabled", **tiny).ok()
    assert "torch" in outcome.out.split()
    assert "wandb" not in outcome.out.split()


def test_online_gets_the_run_folders_numbers_and_stays_one_run_after_a_resume(tiny, server, cli):
    Path("stop.py").write_text(
        "from helpers import InterruptAt\ngptlab_listeners = InterruptAt(4).gptlab_listeners",
        encoding="utf-8",
    )
    flags = {"norm": "rmsnorm", "ffn": "moe", "attn": "gated", "plugin": EXAMPLES / "gated.py"}
    flags |= {"probe": "gradients,activations,attention"}
    first = cli("--plugin=stop.py", **tiny | flags, out="run")
    cli("resume", "run", plugin=flags["plugin"]).ok()
    ((id, run),) = server.runs.items()
    assert f"/team/gptlab/runs/{id}" in first.err
    assert own_keys(server.history[id]) == rows("run")
    assert set(rows("run")[-1]) >= {
        *("step", "tokens", "flops", "seconds", "train/lr", "train/grad_norm", "moe/z_loss"),
        *("probe/update_ratio/layer_0", "probe/attention_entropy/layer_1"),
        *(
            f"{split}/{name}"
            for split in ("train", "val")
            for name in ("loss", "perplexity", "bpb")
        ),
        *("perf/tokens_per_second", "perf/peak_memory_mb"),
    }
    assert run["displayName"] == run["groupName"]
    assert run["displayName"].startswith("rmsnorm+moe+gated layers=2 width=32")
    assert {"rmsnorm", "moe", "width=32"} <= set(run["tags"])
    config, record = (
        server.config(id),
        json.loads(Path("run/config.json").read_text(encoding="utf-8")),
    )
    assert [config[key] for key in ("norm", "pos", "gated_inner")] == ["rmsnorm", "learned", "mha"]
    assert config["data_fingerprint"] == record["data"]["fingerprint"]
    assert config["params"] == record["cost"]["params"]


@pytest.mark.parametrize("shared", [False, True])
def test_private_text_reaches_wandb_only_on_request(shared, tiny, tmp_path, monkeypatch):
    home = tmp_path / f"{MARKER}-home"
    (home / f"{MARKER}-diary").mkdir(parents=True)
    monkeypatch.chdir(home)
    Path(f"{MARKER}-diary/{MARKER}.jsonl").write_text(
        json.dumps({MARKER: f"{MARKER} " * 300}), encoding="utf-8"
    )
    given = tiny | {"data": f"{MARKER}-diary", "field": MARKER, "steps": 80, "eval_every": 80}
    with Wandb() as server:
        env = server.env | {"WANDB_CACHE_DIR": str(tmp_path / "client")}
        outcome = process(**given, lr=0.02, wandb_text=shared, out="run", env=env).ok()
    recited = f"{MARKER} {MARKER}".encode()
    assert recited in outcome.err.encode()
    sent = b"".join(path.encode() + body for _, path, body in server.requests)
    files = [path for root in ("run/wandb", tmp_path / "client") for path in Path(root).rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"val/loss" in sent
    assert b"val/loss" in written
    assert (recited in sent, recited in written) == (shared, shared)
    assert (MARKER.encode() in sent) == shared
    # The client's local debug logs name its own folder, and so the working directory.
    assert (MARKER.encode() in written.replace(bytes(home), b"")) == shared


@pytest.mark.parametrize("learns_from", [None, "init_from", "distill_teacher"])
@pytest.mark.long
def test_samples_of_public_text_are_withheld_if_another_model_taught_them(
    learns_from, tiny, server
):
    tiny |= {"data": listener.STDLIB, "max_documents": 5}
    if learns_from:
        tiny[learns_from] = gptlab.train(**tiny, wandb="disabled").folder
    if learns_from == "distill_teacher":
        tiny |= {"loss": "distill", "plugins": IDEAS}
    gptlab.train(**tiny)
    (history,) = server.history.values()
    assert any("samples" in row for row in history) == (learns_from is None)


@pytest.mark.parametrize("fault", [401, pytest.param(503, marks=slow), "silent"])
@pytest.mark.long
def test_training_outlives_a_failing_service_and_can_be_synced_later(
    fault, tiny, connect, cli, monkeypatch
):
    monkeypatch.setattr(listener, "FINISH_SECONDS", 2.0)
    monkeypatch.setenv("GPTLAB_CACHE", "cache")  # empty, so that all that a run can say is said
    with Wandb(fault) as server:
        connect(server)
        outcome = cli(**tiny, out="run", json=True).ok()
    assert outcome.json["status"] == "finished"
    with Wandb() as server:
        upload(outcome.err, server)
    (history,) = server.history.values()
    assert own_keys(history) == rows("run")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the client's process in /proc")
@pytest.mark.parametrize(
    ("story", "runs"),
    [
        ("offline stop 2, online stop 3, offline stop 4, offline stop 5, offline", 1),
        ("offline kill 6, offline", 1),
        ("online kill 6, online", 1),
        *(
            pytest.param(story, runs, marks=slow)
            for story, runs in [
                ("offline stop 2, online", 1),
                ("offline stop 2, upload, offline", 1),
                ("offline stop 2, upload, online", 1),
                ("offline stop 2, disabled stop 4, offline", 1),
                ("online stop 2, 401 stop 4, online", 1),
                ("online stop 2, 401", 1),
                ("offline stop 2, silent", 1),
                ("online stop 2, silent stop 4, online", 1),
                ("online stop 2, silent stop 4, offline", 2),
                ("offline stop 2, release, offline", 1),
                ("online stop 2, release, online", 1),
                ("online stop 2, release, offline", 2),
                ("offline kill 3, offline", 1),
                ("online kill 3, online", 1),
                ("offline kill 6, online", 1),
                ("silent kill 6, online", 1),
                ("online kill 6, offline", 2),
                ("online kill 3, online kill 7, online", 1),
                ("offline stop 2, offline kill 6, offline kill 7, offline", 1),
                ("online kill 6, online stop 5, offline", 1),
            ]
        ),
    ],
)
@pytest.mark.long
def test_wandb_gets_each_step_once_and_in_order(story, runs, tiny, server, capsys, monkeypatch):
    """Each process of the story has a mode or a fault, and is stopped or killed at a step."""
    monkeypatch.setattr(listener, "FINISH_SECONDS", 2.0 if "silent" in story else 60.0)
    tiny |= {"steps": 8, "log_every": 1, "checkpoint_every": "4", "out": RUN}
    for part in story.split(", "):
        how, end, step = [*part.split(), "", 0][:3]
        server.fault, server.is_silent = {"401": 401, "silent": "silent"}.get(how), False
        mode, resumes = "online" if server.fault else how, Path(RUN).exists()
        settings = ({} if resumes else tiny) | {"wandb": mode}
        if how == "upload":
            upload(capsys.readouterr().err, server)
        elif how == "release":  # which stored only the id
            id = json.loads(Path(RUN, "wandb.json").read_text(encoding="utf-8"))["id"]
            Path(RUN, "wandb.json").write_text(
                json.dumps({"format_version": 1, "id": id}), encoding="utf-8"
            )
        elif end == "kill":
            arrived = partial(server.has_step, int(step) - 1) if how == "online" else lambda: True
            kill(["resume", RUN] * resumes, settings, int(step), arrived)
        else:
            capsys.readouterr()
            settings["plugins"] = [InterruptAt(int(step or 0))]
            with pytest.raises(KeyboardInterrupt) if end else nullcontext():
                gptlab.resume(RUN, **settings) if resumes else gptlab.train(**settings)
    told = capsys.readouterr().err
    server.fault, server.is_silent = None, False
    if how == "online":  # a command that was printed earlier must now add nothing
        told = f"wandb sync '{RUN}/wandb'" if "offline" in story else ""
    if told:
        upload(told, server)
    id = json.loads(Path(RUN, "wandb.json").read_text(encoding="utf-8"))["id"]
    assert steps_of(server.history[id]) == steps_of(rows(RUN)) == [*range(1, 9)]
    assert len(server.runs) == runs
    assert ("Delete the old one" in told) == (runs == 2)


def test_one_command_uploads_a_study_though_a_run_of_it_was_killed(
    tiny, server, cli, trained, monkeypatch
):
    def leave_a_killed_run(*_):
        (killed := Path("my study/runs/killed/wandb/offline-run-1-x")).mkdir(parents=True)
        (killed / "run-x.wandb").write_bytes(b":W&B\xe1\xbe\x00")  # all that an early kill leaves
        journal = {"format_version": 1, "id": "x", "logs": {killed.name: None}}
        (killed.parents[1] / "wandb.json").write_text(json.dumps(journal))

    monkeypatch.setattr("gptlab_experiments.study.study.write_report", leave_a_killed_run)
    outcome = cli("study", "baseline", "rope", **tiny, seeds=1, out="my study", wandb="offline")
    upload(outcome.ok().err, server)
    ids = {run["jobType"]: id for id, run in server.runs.items()}
    assert server.history[ids["summary"]][0]["verdicts"]["nrows"] == 2
    for arm in ("baseline", "rope"):
        (journal,) = Path("my study/runs").glob(f"{arm}-*/wandb.json")
        assert own_keys(server.history[ids[arm]]) == rows(journal.parent)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wandb.json", '{"format_version": 1, "id": "../../x"}'),
        ("wandb.json", '{"format_version": 1, "id": "x", "logs": {"run-x": "many"}}'),
        ("wandb/settings", "[default]"),
    ],
)
def test_a_strangers_wandb_files_are_refused(name, content, tiny, cli):
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, out="run", plugins=[InterruptAt(2)])
    Path("run/wandb").mkdir()
    Path("run", name).write_text(content, encoding="utf-8")
    cli("resume", "run", wandb="offline").refused(name)
