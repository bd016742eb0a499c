"""The real client, offline and against a stand-in on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import gptlab
from helpers import EXAMPLES, InterruptAt, process, rows
from helpers.servers import Wandb

MARKER = "zebrafinch"


def leet(*words):
    command = [sys.executable, "-m", "wandb", "leet", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def own_keys(history):
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in history]


def test_without_an_account_it_logs_offline_and_says_how_to_go_on(tiny, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    del tiny["data"]
    outcome = process(**tiny, max_documents=3, eval_tokens=99, out="run", json=True).ok()
    assert "standard-library" in outcome.err
    assert "wandb sync run/wandb/offline-run-" in outcome.err
    logged = leet("summary", "run/wandb")
    assert logged["summary"]["val/loss"] == outcome.json["val_loss"]
    assert logged["summary"]["sample"] == Path("run/sample.txt").read_bytes().decode()
    assert list(Path("run/wandb").rglob("samples*.html"))


def test_disabled_does_not_import_wandb(tiny):
    script = "from gptlab_experiments.cli.main import *; main(sys.argv[1:]); print(*sys.modules)"
    outcome = process(command=[sys.executable, "-c", script], wandb="disabled", **tiny).ok()
    assert "torch" in outcome.out.split()
    assert "wandb" not in outcome.out.split()


def test_online_gets_the_run_folders_numbers_and_stays_one_run_after_a_resume(tiny):
    Path("stop.py").write_text(
        "from helpers import InterruptAt\ngptlab_listeners = InterruptAt(4).gptlab_listeners"
    )
    flags = {"norm": "rmsnorm", "ffn": "moe", "attn": "gated", "plugin": EXAMPLES / "gated.py"}
    flags |= {"probe": "gradients,activations,attention"}
    with Wandb() as server:
        env = server.env | {"PYTHONPATH": str(Path(__file__).parents[2])}
        first = process("--plugin=stop.py", **tiny | flags, out="run", env=env)
        process("resume", "run", plugin=flags["plugin"], env=env).ok()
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
    config, record = server.config(id), json.loads(Path("run/config.json").read_text())
    assert [config[key] for key in ("norm", "pos", "gated_inner")] == ["rmsnorm", "learned", "mha"]
    assert config["data_fingerprint"] == record["data"]["fingerprint"]
    assert config["params"] == record["cost"]["params"]


@pytest.mark.parametrize("shared", [False, True])
def test_private_text_reaches_wandb_only_on_request(shared, tiny, tmp_path, monkeypatch):
    home = tmp_path / f"{MARKER}-home"
    (home / f"{MARKER}-diary").mkdir(parents=True)
    monkeypatch.chdir(home)
    Path(f"{MARKER}-diary/{MARKER}.jsonl").write_text(json.dumps({MARKER: f"{MARKER} " * 300}))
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


@pytest.mark.parametrize("fault", [401, pytest.param(503, marks=pytest.mark.slow), "silent"])
def test_training_outlives_a_failing_service_and_can_be_synced_later(fault, tiny):
    with Wandb(fault) as server:
        # With nothing cached, so that all that a run can say is said.
        env = server.env | {"GPTLAB_CACHE": "cache"}
        outcome = process(**tiny, out="run", json=True, env=env).ok()
    assert outcome.json["status"] == "finished"
    told = outcome.err.rpartition("wandb sync ")[2].split()
    with Wandb() as server:
        process("sync", *told, command=[sys.executable, "-m", "wandb"], env=server.env).ok()
    (history,) = server.history.values()
    assert own_keys(history) == rows("run")


@pytest.mark.parametrize(
    ("name", "content"),
    [("wandb.json", '{"format_version": 1, "id": "../../x"}'), ("wandb/settings", "[default]")],
)
def test_a_strangers_wandb_files_are_refused(name, content, tiny, cli):
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, out="run", plugins=[InterruptAt(2)])
    Path("run/wandb").mkdir()
    Path("run", name).write_text(content)
    cli("resume", "run", wandb="offline").refused(name)
