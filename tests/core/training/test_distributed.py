"""Real gloo processes on loopback, started by torchrun."""

import socket
import sys
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab.storage.checkpoint import read_weights
from helpers import HOOKED, IDEAS, TANGLED, InterruptAt, process, prose, rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

SPY = """
import torch, gptlab
@gptlab.hookimpl
def gptlab_listeners():
    seen = {}
    def listen(event):
        if isinstance(event, gptlab.events.Started):
            seen["run"] = event
        if isinstance(event, gptlab.events.Stepped):
            gradients = [p.grad for p in seen["run"].model.parameters()]
            torch.save(gradients, seen["run"].folder / f"gradients-{event.step}.pt")
    return [listen]
"""


def two_ranks(*words, **flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "gptlab_experiments"]
    return process(*words, command=torchrun, env={"GLOO_SOCKET_IFNAME": "lo"}, **flags).ok()


@pytest.mark.long
def test_one_batch_two_accumulated_and_two_ranks_give_the_same_gradients(tiny, cli):
    """17 windows: the third update has one, which leaves a rank with none."""
    Path("spy.py").write_text(SPY, encoding="utf-8")
    Path("a.txt").write_bytes(prose(300).encode("ascii", "ignore")[:560])
    del tiny["steps"]
    given = tiny | {"data": "a.txt", "split": "50/50", "epochs": 1, "grad_clip": 0, "lr": 1e-4}
    given |= {"plugin": "spy.py", "json": True}
    one = cli(**given | {"batch_size": 8}, out="one").json
    cli(**given, grad_accum=2, out="accumulated").ok()
    ranks = two_ranks(**given, grad_accum=2)

    assert ranks.err.count("Training baseline") == len(list(Path("runs").iterdir())) == 1
    assert ranks.json["tokens"] == 17 * 16
    assert ranks.json["val_loss"] == pytest.approx(one["val_loss"], abs=1e-5)
    for other in ("accumulated", ranks.json["folder"]):
        for step in (1, 2, 3):
            expected, found = (torch.load(f"{run}/gradients-{step}.pt") for run in ("one", other))
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        assert rows(other)[-1]["train/loss"] == pytest.approx(rows("one")[-1]["train/loss"])


@pytest.mark.long
def test_a_run_with_idle_experts_resumes_at_another_world_size_and_does_not_hang(tiny):
    """One window to a batch, so that the balance loss is the same however they are shared."""
    given = tiny | {"context": 4, "batch_size": 1, "grad_accum": 4, "eval_tokens": 20}
    given |= {"ffn": "moe", "moe_experts": 32, "moe_top_k": 1}
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**given, out="run", plugins=[InterruptAt(2)])
    resumed, whole = two_ranks("resume", "run", json=True).json, gptlab.train(**given)
    assert resumed["val_loss"] == pytest.approx(whole.summary["val_loss"], abs=1e-4)
    assert [row["step"] for row in rows("run")] == [1, 3, 6]
    assert [rows("run")[-1][f"moe/load/layer_0/{expert}"] for expert in range(32)].count(0) >= 24


@pytest.mark.long
def test_shared_values_and_modules_probes_and_averaged_weights_survive_two_ranks(tiny):
    given = tiny | TANGLED | {"optimizer": "schedule-free", "schedule": "flat", "grad_accum": 2}
    given |= {"activation_checkpointing": True, "probe": "gradients,attention", "eval_tokens": 99}
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**given, out="run", plugins=[*IDEAS, InterruptAt(2)])
    two_ranks("resume", "run", *(f"--plugin={file}" for file in IDEAS))
    expected = gptlab.train(**given, plugins=IDEAS).metrics[-1]
    for key in ("val/loss", "probe/grad_norm/layer_2"):
        assert rows("run")[-1][key] == pytest.approx(expected[key], abs=1e-4)


@pytest.mark.parametrize("settings", HOOKED.values(), ids=HOOKED)
@pytest.mark.long
def test_the_hooks_for_training_and_data_give_one_ranks_result_on_two(settings, tiny):
    """The batch ramp starts with one sequence, which leaves a rank with none."""
    given = tiny | settings | {"batch_size": 1, "grad_accum": 2, "lr": 1e-3, "eval_tokens": 99}
    if settings is HOOKED["curriculum"]:
        given["optimizer"] += "+cautious"
    two_ranks(*(f"--plugin={file}" for file in IDEAS), **given, out="two")
    one = gptlab.train(**given, plugins=IDEAS, out="one")
    for key in ("val/loss", "train/loss", "tokens", "flops"):
        assert rows("two")[-1][key] == pytest.approx(one.metrics[-1][key], abs=1e-4)
    expected, found = (read_weights(Path(run, "model.safetensors")) for run in ("one", "two"))
    for name in (name for name in expected if name.endswith("ffn.bias")):  # from on_update
        assert expected[name].any()
        assert torch.equal(found[name], expected[name])
