"""What is asked of Slurm, and what is made of its answers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gptlab
from gptlab import GptlabError
from gptlab.support import write_record
from gptlab_experiments.study.launch import slurm
from gptlab_experiments.study.launch.job import Job
from helpers import outcome_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Slurm's commands are POSIX's")

COMMANDS = {
    "sbatch": 'cp "$1" script; env > env; echo >> jobs; echo Submitted batch job $(wc -l < jobs)',
    "squeue": '[ "$SQUEUE_PARTITION$SLURM_CLUSTERS" = far ] && cat queue',
    "scancel": 'echo "$@" >> cancelled',
    "scontrol": 'echo "$@" >> controlled',
    "sacct": "echo Slurm accounting storage is disabled >&2; exit 1",
    "srun": "exit 1",
}
JOB = Job({"out": "run"}, gptlab.config.Labels(), {})


@pytest.fixture
def launcher(monkeypatch):
    """Makes launchers for a Slurm that runs nothing, and whose queue is the file `queue`."""
    Path("bin").mkdir()
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    monkeypatch.setattr(slurm, "_QUEUE_SECONDS", 0, raising=False)
    return lambda settings="mem=1G": slurm.SlurmLauncher(Path(), settings, None)


def submitted():
    return Path("jobs").read_text(encoding="utf-8").count("\n")


def end_run(status, monkeypatch):
    write_record(JOB.folder.summary, {})
    monkeypatch.setattr(type(JOB.folder), "status", lambda self: status)


def submission():
    from submitit.helpers import DelayedSubmission

    (path,) = Path("slurm").glob("*/1_submitted.pkl")
    return DelayedSubmission.load(path)


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ("time=90", ["--time=90", "--signal=USR2@90"]),
        ("time=90:01", ["--time=91"]),
        ("slurm_time=04:00:00", ["--time=240"]),
        ("time=1-2", ["--time=1560"]),
        ("time=1-2:3", ["--time=1563"]),
        ("timeout_min=1-2:3:4", ["--time=1564"]),
        ("time=UNLIMITED", ["--time=0", "--signal=USR2@90"]),
        ("time=2", ["--signal=USR2@30"]),
        ("mem_gb=1.5,account=007", ["--mem=1536MB", "--account=007"]),
        ("mem_per_cpu=250,cpus_per_task=8", ["--mem-per-cpu=250"]),
        ("mem=16G,name=7", ["--mem=16G", "--job-name=7"]),
        ("gpus_per_node=a100:1,exclusive=true", ["--gpus-per-node=a100:1", "--exclusive"]),
        ("setup=module load cuda", ["module load cuda"]),
    ],
)
def test_settings_reach_sbatch_as_they_were_meant(settings, lines, launcher):
    launcher(settings).start(JOB, 0)
    script = Path("script").read_text(encoding="utf-8").replace("#SBATCH ", "").splitlines()
    assert set(lines) <= set(script)


@pytest.mark.parametrize("spelling", ["cpus-per-task", "slurm_cpus_per_task"])
def test_a_run_gets_and_uses_the_cpus_that_were_asked_for(spelling, launcher):
    made = launcher(f"{spelling}=4,srun_args=--cpu-bind none,stderr_to_stdout=false")
    made.start(JOB, 0)
    assert made.threads == 4
    assert ".err --cpus-per-task=4 --cpu-bind none " in Path("script").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("time=4h", "HH:MM:SS"),
        ("time=60,timeout_min=30", "Keep one"),
        ("mem=8G,mem_gb=16", "Keep one"),
        ("signal_delay_s=2m", "whole number"),
        ("cpus_per_task=all", "whole number"),
        ("mem_gb=16G", "mem=16G"),
        ("nodes=2", "Leave out nodes"),
        ("tasks_per_node=2", "one process"),
        ("use_srun=never", "true or false"),
        ("additional_parameters=x", "SBATCH_"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, remedy, launcher):
    with pytest.raises(GptlabError) as refusal:
        launcher(settings)
    assert remedy in str(refusal.value).removeprefix(f"--slurm {settings}")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("time=1", "Allow 2 minutes"),
        ("time=10,signal_delay_s=600", "Allow 11 minutes or more, or lower signal_delay_s"),
        ("mem=16", "mem=16G"),
        ("array_parallelism=4", "--jobs"),
        ("gpus_per_node=8", "leaves 7 idle"),
        ("gpus_per_node=a100:4", "leaves 3 idle"),
        ("slurm_gpus_per_task=2", "leaves 1 idle"),
        ("gres=gpu:8", "leaves 7 idle"),
        ("gres=gpu:2080:2", "leaves 1 idle"),
    ],
)
def test_doubtful_settings_that_the_first_release_took_warn(settings, remedy, launcher, capsys):
    launcher(settings).start(JOB, 0)
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("settings", ["gpus_per_node=1", "gres=gpu:2080:1", "gres=scratch:100"])
def test_one_gpu_draws_no_warning(settings, launcher, capsys):
    launcher(settings)
    assert "idle" not in capsys.readouterr().err


@pytest.mark.parametrize(("settings", "warning"), [("time=4:00:00", 90), ("signal_delay_s=40", 40)])
def test_a_job_that_times_out_is_requeued_within_its_warning(
    settings, warning, launcher, monkeypatch
):
    from submitit.core.job_environment import SignalHandler
    from submitit.slurm.slurm import SlurmJobEnvironment

    launcher(settings).start(JOB, 0)
    delayed = submission()
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SUBMITIT_FOLDER", "requeued")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    Path("requeued").mkdir()
    node = SlurmJobEnvironment()
    with pytest.raises(SystemExit):
        SignalHandler(node, node.paths, delayed).checkpoint_and_try_requeue(node._usr_sig())
    assert Path("controlled").read_text(encoding="utf-8") == "requeue 1\n"
    assert warning / 2 < delayed.function.job.seconds_to_save < warning - 5


def test_a_study_that_is_itself_a_job_keeps_its_allocation_to_itself(launcher, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    launcher().start(JOB, 0)
    passed = set(Path("env").read_text(encoding="utf-8").splitlines())
    assert {"SLURM_CONF=1", "SBATCH_CLUSTERS=far"} <= passed
    assert "SLURM_MEM_PER_CPU=1" not in passed
    assert os.environ["SLURM_MEM_PER_CPU"] == "1"


def test_a_run_that_finishes_as_it_is_warned_is_not_requeued(monkeypatch):
    end_run("finished", monkeypatch)
    assert slurm.Task(JOB).checkpoint() is None


@pytest.mark.parametrize(
    ("state", "status", "jobs", "error"),
    [
        ("SUSPENDED", "unfinished", 1, None),
        ("PENDING", "interrupted", 1, None),  # Slurm has requeued it itself
        ("COMPLETED", "interrupted", 2, None),
        ("PREEMPTED", "unfinished", 2, None),
        ("NODE_FAIL", "unfinished", 2, None),
        ("CANCELLED", "interrupted", 1, "job 1 ended as CANCELLED"),
        ("OUT_OF_MEMORY", "unfinished", 1, "job 1 ended as OUT_OF_MEMORY"),
        (None, "unfinished", 1, "job 1 ended as UNKNOWN"),
    ],
)
def test_a_run_goes_on_once_and_only_if_slurm_stopped_it(
    state, status, jobs, error, launcher, monkeypatch
):
    running = launcher().start(JOB, 0)
    end_run(status, monkeypatch)
    if status == "interrupted":
        next(Path("slurm").iterdir()).joinpath("1_0_result.pkl").touch()
    Path("queue").write_text(f"{1 if state else 77}|{state}|None\n", encoding="utf-8")
    assert (running.is_running(), submitted()) == (not error, jobs)
    assert not error or error in Path("run/log.txt").read_text(encoding="utf-8")


def test_a_run_that_fails_to_resume_is_not_taken_for_pre_empted(launcher, monkeypatch):
    end_run("interrupted", monkeypatch)
    running = launcher().start(JOB, 0)
    next(Path("slurm").iterdir()).joinpath("1_0_result.pkl").touch()
    Path("queue").write_text("1|COMPLETED|None\n", encoding="utf-8")
    assert (running.is_running(), submitted()) == (False, 1)


@pytest.mark.parametrize(
    ("queue", "news"), [("1|PENDING|PartitionTimeLimit", "PartitionTimeLimit"), (None, "failed")]
)
def test_a_wait_that_may_never_end_is_told_once(queue, news, launcher, capsys):
    running = launcher().start(JOB, 0)
    if queue:
        Path("queue").write_text(queue, encoding="utf-8")
    assert running.is_running() and running.is_running()
    assert capsys.readouterr().err.count(news) == 1


def test_stopping_cancels_every_live_job_in_one_call(launcher):
    made = launcher()
    first, *_ = (made.start(JOB, slot) for slot in range(3))
    Path("queue").write_text(
        "1|FAILED|None\n2|RUNNING|None\n3|PENDING|Resources\n", encoding="utf-8"
    )
    assert not first.is_running()
    made.close()
    assert Path("cancelled").read_text(encoding="utf-8") == "--quiet 2 3\n"


OUTLASTS_ITS_LIMIT = """
import os, time, gptlab
def listen(event):
    is_first_try = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
    if is_first_try and isinstance(event, gptlab.events.Stepped):
        time.sleep(1)
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@pytest.mark.slow
def test_on_a_real_slurm_a_run_outlasts_its_limit_and_ends_as_it_would_here(tiny, cli):
    """The nodes must see pytest's --basetemp, and compute as this machine does."""
    if not (partition := os.environ.get("GPTLAB_TEST_SLURM_PARTITION")):
        pytest.skip("it submits real jobs: name a partition in GPTLAB_TEST_SLURM_PARTITION")
    if not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True).returncode:
        pytest.skip("there is no working sinfo")
    Path("outlasts.py").write_text(OUTLASTS_ITS_LIMIT, encoding="utf-8")
    flags = tiny | {"steps": 200, "eval_every": 50, "threads": 1}
    settings = f"partition={partition},time=00:02:00"
    study = flags | {"plugin": "outlasts.py", "seeds": 1, "slurm": settings, "json": True}
    outcome = cli("study", "baseline", "rope", **study).ok()
    assert "submitted again" not in outcome.err
    for pos, arm in zip(("learned", "rope"), outcome.json["tables"][0]["arms"], strict=True):
        (run,) = arm["runs"]
        assert "Saved at step" in Path(run, "log.txt").read_text(encoding="utf-8")
        assert outcome_of(run) == outcome_of(gptlab.train(**flags, pos=pos).folder)


PRE_EMPTS = """
import os, signal, time, gptlab
@gptlab.hookimpl
def gptlab_listeners():
    seen = {}
    def listen(event):
        if isinstance(event, gptlab.events.Started):
            seen["pos"] = event.record["options"]["pos"]
        if event == gptlab.events.Stepped(2) and seen["pos"] == "rope":
            os.kill(os.getppid(), signal.SIGUSR2)  # as Slurm warns submitit
            time.sleep(2)
        elif event == gptlab.events.Stepped(2):
            os.kill(os.getpid(), signal.SIGTERM)  # as Slurm stops every process of a job
    return [listen]
"""


@pytest.mark.slow
def test_slurm_through_submitits_local_executor_resumes_pre_empted_runs(tiny, cli):
    Path("pre_empts.py").write_text(PRE_EMPTS, encoding="utf-8")
    flags = tiny | {"plugin": "pre_empts.py", "seeds": 1, "json": True}
    answer = (
        cli("study", "baseline", "rope", slurm="cluster=local,timeout_min=5", **flags).ok().json
    )
    cli("resume", answer["folder"]).refused("--slurm")
    for pos, arm in zip(("learned", "rope"), answer["tables"][0]["arms"], strict=True):
        (run,) = map(gptlab.Run, arm["runs"])
        assert "Resuming" in (run.folder / "log.txt").read_text(encoding="utf-8")
        assert outcome_of(run.folder) == outcome_of(gptlab.train(**tiny, pos=pos).folder)
