"""Studies on GPUs that are not here: an old driver, a card in exclusive mode, and a Mac."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gptlab
from gptlab.api import configure, prepare
from gptlab.config import DeviceConfig
from gptlab.config.resolve import resolve
from gptlab.plugins import load_registry
from gptlab.tools import bench
from gptlab.training import Machine, machine
from gptlab_experiments import run_study
from gptlab_experiments.study.launch import exclusive, pace, resources, scheduler
from gptlab_experiments.study.trials import Trial
from helpers import linux_only

pytestmark = pytest.mark.usefixtures("trained")


def settings_of(answer, key):
    runs = [run for arm in answer["tables"][0]["arms"] for run in arm["runs"]]
    assert not answer["failed_runs"]
    return {gptlab.Run(run).settings[key] for run in runs}


@pytest.mark.long
def test_cards_that_the_driver_counts_but_torch_cannot_use_are_left_alone(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    answer = run_study("baseline", "rope", **tiny | {"device": "auto"}, seeds=2)
    assert settings_of(answer, "device") == {"cpu"}


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    """Makes torch report two cards, and puts an nvidia-smi with that script on the PATH."""

    def install(script):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        exclusive._has_exclusive_card.cache_clear()

    card = SimpleNamespace(major=9, total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    yield install
    exclusive._has_exclusive_card.cache_clear()


@linux_only
@pytest.mark.parametrize(
    ("script", "device", "expected"),
    [
        ("echo Default; echo Exclusive_Process", "auto", True),
        ("echo Exclusive_Process", "cpu", False),
        ("echo Default; echo Default", "cuda", False),
        ("exit 9", "cuda", False),
    ],
)
def test_exclusive_mode_is_read_from_nvidia_smi(script, device, expected, nvidia_smi, registry):
    nvidia_smi(script)
    assert exclusive.is_exclusive(resolve([{"device": device}], registry)) == expected


@linux_only
@pytest.mark.parametrize(
    ("mode", "jobs", "holds", "expected"),
    [
        ("Default", None, 0, 16),
        ("Exclusive_Process", None, 0, 2),
        ("Exclusive_Process", 6, 0, 2),
        ("Exclusive_Process", 1, 0, 1),
        ("Exclusive_Process", None, 1, 1),
    ],
)
def test_an_exclusive_card_takes_one_run(
    mode, jobs, holds, expected, nvidia_smi, tiny, registry, monkeypatch
):
    config = resolve([tiny, {"device": "auto"}], registry)
    run = prepare.prepare_run(config, prepare.load_run_corpus(config))
    nvidia_smi(f"echo {mode}")
    monkeypatch.setattr(resources, "usable_cores", lambda: 32)
    monkeypatch.setattr(resources, "call_on_device", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: holds)
    trial = SimpleNamespace(config=config, prepared=run)
    assert resources._divide_machine([trial], 40, jobs)[0] == expected


NOTES_ITS_PROCESS = """
import os, gptlab
class Noted(gptlab.FeedForward):
    def activate(self, hidden):
        if hidden.shape == (5, 16, 128):  # the run's own batch, which no check uses
            with open("pids.txt", "a") as file:
                print(os.getpid(), file=file)
        return hidden.relu()
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "noted", Noted)]
"""


@pytest.fixture
def exclusive_cpu(monkeypatch):
    """Treats the CPU as a card in exclusive mode, and lists the jobs that workers are given."""
    jobs = []
    for module in (exclusive, resources):
        monkeypatch.setattr(module, "is_exclusive", lambda config: True)
    monkeypatch.setattr(scheduler.Worker, "start", lambda self, job: jobs.append(job))
    monkeypatch.setattr(pace, "step_seconds", bench.step_seconds)
    return jobs


@pytest.mark.long
def test_the_study_itself_never_computes_on_an_exclusive_card(exclusive_cpu, tiny, monkeypatch):
    Path("noted.py").write_text(NOTES_ITS_PROCESS)
    monkeypatch.setattr(Machine, "is_accelerator", True)
    monkeypatch.setattr(prepare, "require_correct_device", lambda *_: pytest.fail("checked here"))
    settings = tiny | {"batch_size": 5, "plugins": ["noted.py"], "seeds": 2, "match": "time"}
    run_study("baseline", "ffn=noted", **settings, multiplier=True)
    pids = set(Path("pids.txt").read_text().split())
    assert len(pids) == 2  # one matched the budgets, and one estimated the runs' time
    assert str(os.getpid()) not in pids
    assert len(exclusive_cpu) >= 4
    assert all(job.seconds for job in exclusive_cpu)


@pytest.mark.long
def test_a_refusal_in_the_other_process_is_raised_here(exclusive_cpu, tiny, registry):
    config = resolve([tiny, {"device": "cuda:9"}], registry)
    run = prepare.prepare_run(config, prepare.load_run_corpus(config))
    with pytest.raises(gptlab.GptlabError, match="cuda:9 is not available"):
        exclusive.call_on_device(resources._check_devices, [run])


@pytest.mark.long
def test_a_notebook_that_holds_an_exclusive_card_trains_every_run_itself(
    exclusive_cpu, tiny, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: 2**21)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(sys, "executable", "no other process may start")
    assert settings_of(run_study("baseline", "rope", **tiny, seeds=2), "seed") == {0, 1}
    assert not exclusive_cpu


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(machine, "_can_allocate", lambda device: True)
    monkeypatch.setattr(resources, "usable_cores", lambda: 4)
    assert machine.resolve_device(DeviceConfig())[0] == "mps"


@pytest.mark.long
def test_a_mac_trains_small_runs_on_its_cores_and_resumes_there(mac, tiny, cli, trained):
    del tiny["device"]
    done = cli("study", "baseline", "rope", **tiny, seeds=2, out="s", json=True).ok()
    assert settings_of(done.json, "device") == {"cpu"}
    assert "4 at a time" in done.err
    cli("resume", "s").ok()
    assert len(trained) == 4


@pytest.mark.parametrize(
    ("settings", "earlier", "expected"),
    [
        ({"protocol": "quick"}, [], "cpu"),
        ({"protocol": "standard"}, [], "cpu"),
        ({"size": "small"}, [], "auto"),
        ({"protocol": "quick", "device": "mps"}, [], "mps"),
        ({"protocol": "quick"}, ["mps"], "auto"),
        ({"size": "small"}, ["cpu"], "cpu"),
    ],
    ids=str,
)
def test_a_mac_keeps_its_gpu_for_large_runs_and_for_studies_begun_there(
    settings, earlier, expected, mac, tiny
):
    config = configure("baseline", [], [{"data": tiny["data"]} | settings], load_registry())
    config = config.but(tokenizer="byte", vocab_size=512)
    trial = Trial(None, prepare.prepare_run(config, prepare.load_run_corpus(config)), {})
    runs = [SimpleNamespace(record=SimpleNamespace(device_type=each)) for each in earlier]
    ((placed,),) = resources.prefer_cpu_on_a_mac([[trial]], SimpleNamespace(runs=lambda: runs))
    assert placed.config.machine.device == expected


@pytest.mark.long
def test_a_study_that_cannot_time_a_step_says_so(tiny, cli, monkeypatch):
    monkeypatch.setattr(pace, "step_seconds", lambda runs, rounds: [None])
    told = cli("study", "baseline", "rope", **tiny, seeds=1).ok().err
    assert "The time is unknown" in told
    assert "About" not in told


@pytest.mark.parametrize(("compiled", "expected"), [(True, 6 / 8), (False, None)])
def test_a_run_that_fits_only_when_compiled_is_timed_in_smaller_batches(
    compiled, expected, tiny, registry, monkeypatch
):
    def make_step(config, vocab_size, machine):
        if config.training.batch_size > 2:
            raise torch.OutOfMemoryError
        return config.training.sequences_per_step / 8

    config = resolve([tiny, {"batch_size": 6, "compile": compiled}], registry)
    run = prepare.prepare_run(config, prepare.load_run_corpus(config))
    monkeypatch.setattr(bench, "make_step", make_step)
    monkeypatch.setattr(bench, "median_seconds", lambda seconds, *_, **__: seconds)
    assert bench.step_seconds([run], rounds=1) == [expected]
