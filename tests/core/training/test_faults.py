"""Faults, on the real process."""

import gzip
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gptlab
from helpers import (
    ROOT,
    finish,
    linux_only,
    outcome_of,
    process,
    prose,
    rows,
    start,
    strict_json,
    wait_for,
)


@linux_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_resume_command(number, tiny):
    running = start(**tiny | {"steps": 10**6, "eval_every": 10**6}, out="my run")
    wait_for(lambda: Path("my run/metrics.jsonl").exists() and len(rows("my run")) > 1)
    running.send_signal(number)
    outcome = finish(running)
    assert outcome.code == 130
    assert "run-exp resume 'my run'" in outcome.err
    assert "Traceback" not in outcome.err
    run = gptlab.Run("my run")
    assert run.summary["status"] == "interrupted"
    assert f"Saved at step {run.summary['steps']}." in outcome.err
    assert run.sample("the", max_tokens=2).startswith("the")


PRESSES_CTRL_C = """
import runpy, signal, sys
wanted = sys.argv.pop(1)
def press(event, arguments):
    if event == "import" and arguments[0] == wanted:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as cause:
            raise ImportError("as an extension module turns it into") from cause
sys.addaudithook(press)
runpy.run_module("gptlab_experiments", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["torch", "torch._dynamo"])
def test_ctrl_c_while_a_library_is_imported_gives_no_traceback(module, tiny):
    outcome = process(module, command=[sys.executable, "-c", PRESSES_CTRL_C], **tiny)
    assert (outcome.code, outcome.err.splitlines()[-1]) == (130, "Interrupted.")
    assert "Traceback" not in outcome.err


@linux_only
@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.long
def test_kill_9_at_random_moments_ends_in_the_same_weights(kills, tiny):
    Path("big.txt").write_bytes(prose(400_000).encode())
    given = tiny | {"data": "big.txt", "tokenizer": "bpe", "steps": 30, "eval_every": 10}
    given |= {"eval_tokens": 200, "dropout": 0.1, "ffn": "moe", "checkpoint_every": 1}
    command = [sys.executable, ROOT / "tests" / "helpers" / "killer.py", str(kills)]
    done = process(command=command, **given).ok().json
    print(done["moments"])
    assert len(done["moments"]) >= kills
    if kills == 50:
        assert set(done["moments"]) == {"preparing", "training", "saving"}
    for name in done["runs"]:
        assert outcome_of(name) == outcome_of("whole")


FILLS_UP = """
import resource, gptlab
def listen(event):
    if event == gptlab.events.Stepped(3):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
@gptlab.hookimpl
def gptlab_listeners():
    return [listen]
"""


@linux_only
@pytest.mark.long
def test_a_full_disk_is_a_message_and_the_last_checkpoint_still_resumes(tiny):
    Path("fills_up.py").write_text(FILLS_UP, encoding="utf-8")
    given = tiny | {"checkpoint_every": 2}
    process(**given, plugin="fills_up.py", out="run").refused("Cannot write run", "run-exp resume")
    assert not [
        path for path in Path("run").iterdir() if path.name[0] == "." and path.name != ".lock"
    ]
    assert outcome_of(gptlab.resume("run").folder) == outcome_of(gptlab.train(**given).folder)


def test_a_folder_that_cannot_be_written(tiny, cli, monkeypatch):
    Path("file").touch()
    cli(**tiny, out="file/run").refused("Cannot write file")
    cli(**tiny, out="file").refused("is a file")
    monkeypatch.setenv("GPTLAB_CACHE", "file/cache")
    cli(**tiny).refused("Cannot write", "GPTLAB_CACHE")


@pytest.mark.parametrize("ffn", ["gelu", "moe"])
def test_divergence_stops_with_valid_json_and_a_good_checkpoint(ffn, tiny, cli):
    given = tiny | {"steps": 100, "eval_every": 100, "lr": 1e5, "warmup": 0, "ffn": ffn}
    outcome = cli(**given, checkpoint_every=1, out="run", json=True)
    assert (outcome.code, outcome.json["status"], outcome.json["val_loss"]) == (1, "diverged", None)
    assert outcome.json["steps"] < 100
    assert strict_json(Path("run/summary.json").read_text(encoding="utf-8"))["status"] == "diverged"
    assert rows("run")
    kept = safetensors.torch.load_file("run/checkpoint.safetensors")
    assert all(kept[name].isfinite().all() for name in kept if "optimizer" not in name)
    cli("resume", "run").refused("diverged")


@pytest.mark.long
def test_two_runs_prepare_one_corpus_at_once(tiny):
    Path("big.txt").write_bytes(prose(400_000, seed=5).encode())
    given = tiny | {"data": "big.txt", "tokenizer": "bpe", "eval_tokens": 100}
    for running in [start(**given, out=name) for name in "ab"]:
        finish(running).ok()
    assert outcome_of("a") == outcome_of("b")


CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from gptlab_experiments.cli.dispatch import main
results = []
for words in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        results.append([main(words.split()), err.getvalue()])
print(json.dumps(results))
"""


@linux_only
@pytest.mark.long
def test_what_is_too_large_is_refused_with_the_limit_under_a_memory_cap(corpus):
    import pyarrow as pa
    import pyarrow.parquet as pq

    Path("bomb.txt.gz").write_bytes(gzip.compress(b"a" * 10**7) * 1000)
    Path("blank.jsonl.gz").write_bytes(gzip.compress(b" " * 10**7 + b"\n") * 1000)
    for name, head in (("record.jsonl", b'{"body": "'), ("record.xml", b"<body>")):
        with Path(name).open("wb") as file:
            file.write(head + b"word " * 14 * 10**6)
            file.truncate(5 * 10**9)
    repeated = pa.DictionaryArray.from_arrays([0] * 100, ["a" * 10**7])
    pq.write_table(
        pa.table({"body": repeated}), "bomb.parquet", compression="zstd", store_schema=False
    )
    cases = {
        f"--data {corpus} --size gpt2-xl": "the limit here is 2 GB",
        f"--data {corpus} --batch-size 4096": "keeps the same tokens per step",
        "--data bomb.txt.gz": "limit of 200 times",
        "--data blank.jsonl.gz --field body": "limit of 200 times",
        "--data bomb.parquet --field body": "limit of 200 times",
        "--data record.jsonl --field body": "limit of 64 MB",
        "--data record.xml --field body": "limit of 10 MB",
    }
    results = process(*cases, command=[sys.executable, "-c", CAPPED]).ok().json
    for (code, err), message in zip(results, cases.values(), strict=True):
        assert (code, message in err) == (2, True), err
    assert not Path("runs").exists()


def test_running_out_of_memory_suggests_the_same_tokens_per_update(tiny):
    class Greedy(gptlab.FeedForward):
        def forward(self, x):
            return (
                super().forward(x)
                + torch.empty(2**60 if len(x) > 4 else 1, dtype=torch.uint8).numel()
            )

    given = tiny | {"ffn": "greedy", "batch_size": 6, "grad_accum": 2}
    plugins = [gptlab.Variant("ffn", "greedy", Greedy)]
    with pytest.raises(gptlab.GptlabError, match="--batch-size 3 --grad-accum 4"):
        gptlab.train(**given, plugins=plugins, out="run")
    assert gptlab.resume("run", batch_size=3, grad_accum=4, plugins=plugins).summary["steps"] == 6


class CannotDecode(gptlab.Attention):
    def attend(self, q, k, v, context):
        y = super().attend(q, k, v, context).value
        return y + v.view_as(y)


class DislikesSamples:
    @gptlab.hookimpl
    def gptlab_listeners(self):
        return [lambda event: isinstance(event, gptlab.events.Sampled) and 1 / 0]


@pytest.mark.parametrize(("attn", "error"), [("mine", "RuntimeError"), ("mha", "ZeroDivision")])
def test_an_error_in_the_final_sample_leaves_a_finished_run(attn, error, tiny, capsys):
    plugins = [gptlab.Variant("attn", "mine", CannotDecode), DislikesSamples()]
    run = gptlab.train(**tiny, attn=attn, plugins=plugins)
    assert run.summary["status"] == "finished"
    assert run.summary["val_loss"] == run.metrics[-1]["val/loss"]
    assert f"final sample failed ({error}" in capsys.readouterr().err
