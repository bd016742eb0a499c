import gc
import importlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure

# Before torch or wandb is imported: one thread a worker, and no way to reach W&B's service.
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
SCRATCH = Path(os.environ["GPTLAB_CACHE"]).parent if IS_WORKER else Path(tempfile.mkdtemp())
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ.update(
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="passive",
    GPTLAB_CACHE=str(SCRATCH / "cache"),
    NETRC=str(SCRATCH / "netrc"),
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="disabled",
    WANDB_CACHE_DIR=str(SCRATCH / "wandb"),
    WANDB_CONFIG_DIR=str(SCRATCH / "wandb"),
    WANDB_DATA_DIR=str(SCRATCH / "wandb"),
)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

pytest.register_assert_rewrite("helpers")
from helpers import EXAMPLES, IDEAS, ROOT, TINY, Outcome, prose  # noqa: E402


def pytest_unconfigure():
    if not IS_WORKER:
        shutil.rmtree(SCRATCH, ignore_errors=True)


def pytest_collection_finish():
    """As run-exp does, or each collection walks all of torch's and transformers' objects."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _blank_pictures(request, monkeypatch):
    """Plots are built in every test, but rendered only in those marked `draws`: a second each."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(Figure, "savefig", lambda self, path, **_: path.touch())


@pytest.fixture(autouse=True)
def _on_a_cpu(request, monkeypatch):
    """Whatever else the machine has, --device auto is the CPU, unless the test is marked `gpu`."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


@pytest.fixture
def unchecked(monkeypatch):
    """For many runs of a moment, whose check for leaks would take most of their time."""
    monkeypatch.setattr(importlib.import_module("gptlab.api.execute"), "find_leaks", lambda _: None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(prose(500), encoding="utf-8")
    return path


@pytest.fixture
def tiny(corpus):
    """Settings for a run of a moment."""
    return TINY | {"data": str(corpus)}


@pytest.fixture
def old():
    """What the first release wrote. Its extended study is kept without its weights."""
    shutil.copytree(ROOT / "tests" / "format-1", ".", dirs_exist_ok=True)


@pytest.fixture
def second_release(monkeypatch):
    """What 586c66b wrote. Another torch would rightly retrain it, so this one takes its name."""
    from gptlab.plugins import provenance

    shutil.copytree(ROOT / "tests" / "release-586c66b", ".", dirs_exist_ok=True)
    version = provenance._version
    monkeypatch.setattr(
        provenance, "_version", lambda name: "2.13.0+cpu" if name == "torch" else version(name)
    )


@pytest.fixture
def cli(capsys):
    """run-exp, in this process. Keyword arguments become flags."""
    from gptlab_experiments.cli.dispatch import main
    from helpers import words_of

    def run(*words, **flags):
        capsys.readouterr()
        code = main(words_of(words, flags))
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def registry():
    from helpers.corpora import plain_registry

    return plain_registry()


@pytest.fixture(scope="session")
def ideas():
    """A registry with the manual's plugins in it too."""
    from gptlab.plugins.load import load_registry

    return load_registry([*IDEAS, EXAMPLES / "latent.py"])


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    from gptlab import GptlabError
    from gptlab.data.vocabularies import fixed

    try:
        return fixed("gpt2")
    except GptlabError as error:
        pytest.skip(f"the gpt2 vocabulary cannot be downloaded: {error}")


@pytest.fixture
def trained(monkeypatch):
    """The trials that were run. They run in this process, which saves importing torch for each."""
    from gptlab.support import read_dataclass, write_record
    from gptlab_experiments.study.launch import job, pace, scheduler
    from gptlab_experiments.study.plan import JOB

    labels = []

    class InThisProcess:
        def start(self, wanted):
            if not wanted.task:
                labels.append(f"{wanted.labels.arm}, seed {wanted.settings['seed']}")
            write_record(path := wanted.folder.path / JOB, wanted)
            job.work(read_dataclass(job.Job, path))

        prestart = is_running = ask_to_stop = close = lambda self, *_: False

    monkeypatch.setattr(scheduler, "Worker", InThisProcess)
    monkeypatch.setattr(pace, "step_seconds", lambda runs, rounds: [0.01])
    return labels
