"""Workers outlive their trials, and nothing else does."""

import errno
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import filelock
import psutil
import pytest
import torch

import gptlab
from gptlab.api import prepare
from gptlab.training import machine
from gptlab_experiments import run_study
from gptlab_experiments.study.launch import resources, scheduler, worker
from gptlab_experiments.study.launch.failure import read_failure
from gptlab_experiments.study.launch.job import Job
from helpers import finish, linux_only, start, wait_for

MISBEHAVES = """
import ctypes, os, signal, torch, gptlab
def listen(event):
    if not isinstance(event, gptlab.events.Started):
        return
    with open("starts.txt", "a") as file:
        print(os.getppid(), hasattr(torch, "spoilt"), file=file)
    torch.spoilt = True
    match event.record["options"]["pos"]:
        case "none":
            os.kill(os.getpid(), signal.SIGKILL)
        case "alibi":
            os.kill(os.getppid(), signal.SIGKILL)
            ctypes.PyDLL(None).sleep(600)
        case "rope":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.fixture
def flags(tiny):
    Path("starts.txt").touch()
    Path("misbehaves.py").write_text(MISBEHAVES, encoding="utf-8")
    return tiny | {"plugin": "misbehaves.py", "seeds": 1, "jobs": 1, "json": True}


def starts():
    return [line.split() for line in Path("starts.txt").read_text(encoding="utf-8").splitlines()]


@linux_only
@pytest.mark.long
def test_global_state_and_a_kill_cost_only_their_own_trial(flags, cli):
    outcome = cli("study", "baseline", "pos=none", "swiglu", "pos=alibi", "rmsnorm", **flags)
    assert [row["seeds"] for row in outcome.json["comparisons"]] == [0, 1, 0, 1]
    assert outcome.err.count("was killed by signal 9") == 2
    workers, spoilt = zip(*starts(), strict=True)
    assert set(spoilt) == {"False"}
    assert len(set(workers[:4])) == 1  # and then that worker itself was killed
    assert not psutil.Process().children()


@linux_only
@pytest.mark.long
def test_so_does_a_hang(flags, cli, monkeypatch):
    def has_hung(self):  # the real rule, less the wait for a worker to start
        return self._metrics.match("rope-*/*") and len(starts()) == 2 and real(self)

    real = worker._HangDetector.has_hung
    monkeypatch.setattr(worker, "HANG_SECONDS", -4)
    monkeypatch.setattr(worker._HangDetector, "has_hung", has_hung)
    outcome = cli("study", "baseline", "rope", "swiglu", **flags)
    assert [row["seeds"] for row in outcome.json["comparisons"]] == [0, 1]
    assert "It hung, and was killed" in outcome.err


@linux_only
@pytest.mark.slow
def test_not_even_a_hung_trial_outlives_a_killed_study(flags):
    study = start("study", "rope", "swiglu", **flags)
    wait_for(starts)
    processes = psutil.Process(study.pid).children(recursive=True)
    study.send_signal(signal.SIGKILL)
    finish(study)
    assert len(processes) == 2
    assert not psutil.wait_procs(processes, timeout=120)[1]


def test_minutes_stop_a_running_trial_so_that_it_can_be_resumed(tiny, cli, monkeypatch):
    def is_late(self):
        return any(log.stat().st_size for log in Path("s").glob("runs/*/metrics.jsonl"))

    monkeypatch.setattr(scheduler.Scheduler, "is_past_deadline", property(is_late))
    # As on macOS and Windows, so that their workers are tested too.
    monkeypatch.setattr(scheduler, "Worker", lambda: worker.Worker(forks=False))
    long = tiny | {"steps": 10**6, "eval_every": 10**6, "jobs": 1}
    answer = cli("study", "baseline", "rope", **long, minutes=1, out="s", json=True).ok().json
    (run,) = map(gptlab.Run, Path("s/runs").iterdir())
    assert (run.summary["status"], answer["failed_runs"]) == ("interrupted", 0)
    assert not psutil.Process().children()


@pytest.mark.parametrize(("has_bf16", "chosen"), [(True, "bf16"), (False, "fp32")])
def test_bf16_is_chosen_only_on_request_and_where_the_cpu_has_it(
    has_bf16, chosen, tiny, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert gptlab.train(**tiny, precision="fastest").settings["precision"] == chosen
    assert machine.resolve_device(gptlab.config.DeviceConfig("cpu")) == ("cpu", "fp32")


def test_if_one_arm_cannot_be_compiled_none_is(tiny, trained, monkeypatch, capsys):
    def only_learned_positions(model):
        if "Learned" not in type(model.position).__name__:
            raise RuntimeError("no C++ compiler")
        return model.forward

    def compiled(*arms):
        answer = run_study(*arms, **tiny, seeds=2, compile=True)
        runs = [run for arm in answer["tables"][0]["arms"] for run in arm["runs"]]
        return {gptlab.Run(run).settings["compile"] for run in runs}

    monkeypatch.setattr(torch, "compile", only_learned_positions)
    assert compiled("baseline", "swiglu") == {True}
    assert capsys.readouterr().err.count("Compiling") == 2
    assert compiled("baseline", "rope") == {False}
    assert "none is compiled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flops_per_token", "needed", "runs"), [(1e6, 1e8, 8), (1e6, 3e9, 3), (1e9, 1e8, 1)]
)
def test_small_runs_share_a_gpu_as_far_as_they_fit(flops_per_token, needed, runs):
    card = SimpleNamespace(device=torch.device("cuda"), memory_limit=lambda: 16e9)
    assert resources.runs_per_gpu(flops_per_token * 4096, needed, card) == runs


@pytest.mark.long
def test_a_study_compiles_where_it_pays_unless_that_would_retrain(tiny, trained, monkeypatch):
    def compiled(*arms, **settings):
        answer = run_study(*arms, **tiny, **settings)
        runs = [run for arm in answer["tables"][0]["arms"] for run in arm["runs"]]
        return {gptlab.Run(run).settings["compile"] for run in runs}

    monkeypatch.setattr(torch, "compile", lambda model: model.forward)
    assert compiled("baseline", "rope", seeds=1) == {False}
    flops = gptlab.train(**tiny).metrics[-1]["flops"]
    monkeypatch.setitem(prepare._COMPILE_PAYS_FROM_FLOPS, ("cpu", "fp32"), 1.5 * flops)
    assert compiled("baseline", "layers=6", seeds=1) == {False}
    assert compiled("baseline", "rope", seeds=1, out="one") == {False}
    assert compiled("baseline", "rope", seeds=2, out="two") == {True}
    assert compiled(out="two", seeds=1) == {True}


USES_ITS_PROCESS = """
import signal, subprocess, sys, threading, gptlab
from pathlib import Path
from gptlab.training import signals
def listen(event):
    if event != gptlab.events.Stepped(2):
        return
    reads = "import sys; print(repr(sys.stdin.read()))"
    child = subprocess.check_output([sys.executable, "-c", reads], timeout=60, text=True)
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning, where it goes to a job's every process
        signal.raise_signal(signal.SIGUSR2)
    signals._PATIENCE = -1
    signal.raise_signal(signal.SIGINT)
    (watcher,) = (each for each in threading.enumerate() if "input_closes" in each.name)
    Path("read.txt").write_text(child.strip() + repr(sys.stdin.read()))
    watcher.join()  # the study's own request to stop, which is no second Ctrl-C
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.fixture
def job(tiny):
    settings = tiny | {"out": "run", "threads": 1, "wandb": "disabled"}
    return Job(settings, gptlab.config.Labels(), {}, plugins=("uses.py",))


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=linux_only)])
def test_a_trial_has_no_input_and_saves_however_often_it_is_asked_to(forks, job):
    Path("uses.py").write_text(USES_ITS_PROCESS, encoding="utf-8")
    with closing(worker.Worker(forks)) as running:
        running.start(job)
        wait_for(lambda: Path("read.txt").exists() or not running.is_running())
    log = Path("run/log.txt").read_text(encoding="utf-8")
    assert "Saved at step 2" in log, log
    assert Path("read.txt").read_text(encoding="utf-8") == "''''"


BLOCKS = """
import ctypes, subprocess, sys, gptlab
from pathlib import Path
def listen(event):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("child.txt").write_text(str(child.pid))
    ctypes.PyDLL(None).sleep(600)  # which any handled signal cuts short
    Path("woke.txt").touch()
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("forks", [False, True])
def test_a_hung_job_logs_its_line_and_neither_wakes_nor_leaves_a_child(forks, job, monkeypatch):
    def is_blocked(self):
        if not (Path("child.txt").exists() and Path("child.txt").stat().st_size):
            return False
        children.append(psutil.Process(int(Path("child.txt").read_text(encoding="utf-8"))))
        return children[-1].parent().status() == psutil.STATUS_SLEEPING

    children = []
    Path("uses.py").write_text(BLOCKS, encoding="utf-8")
    monkeypatch.setattr(worker._HangDetector, "has_hung", is_blocked)
    with closing(worker.Worker(forks)) as running:
        running.start(job)
        wait_for(lambda: not running.is_running())
    assert not Path("woke.txt").exists()
    failure = read_failure(Path("run"))
    assert (failure.is_over_a_limit, failure.place) == (True, "uses.py, line 7")
    wait_for(lambda: has_ended(children[-1]))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # in a container, orphans may not be reaped
    except psutil.NoSuchProcess:
        return True


def test_a_worker_that_crashes_at_once_on_windows_costs_only_its_trial(job, monkeypatch):
    def write(line):
        raise OSError(errno.EINVAL, "Invalid argument")

    dead = SimpleNamespace(stdin=SimpleNamespace(write=write), poll=lambda: 0xC0000005)
    monkeypatch.setattr(worker.Worker, "_spawn", lambda self, *_: dead)
    running = worker.Worker(forks=False)
    running.start(job)
    assert not running.is_running()
    assert "status 0xC0000005" in Path("run/log.txt").read_text(encoding="utf-8")


def test_a_worker_is_killed_even_if_its_children_cannot_be_listed(monkeypatch):
    def children(self, recursive):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "children", children)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        worker._kill_tree(process)
        assert process.wait(60)


def test_a_trial_waits_for_the_worker_of_a_killed_study_to_save(tiny, cli, trained, monkeypatch):
    cli("study", "baseline", "rope", **tiny, seeds=1, out="s").ok()
    (folder,) = Path("s/runs").glob("rope-*")
    (folder / "summary.json").unlink()
    orphan = filelock.FileLock(folder / ".lock")
    orphan.acquire()
    monkeypatch.setattr(time, "sleep", lambda _: orphan.release())  # once somebody waits for it
    assert cli("resume", "s", json=True).ok().json["failed_runs"] == 0
