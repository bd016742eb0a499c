"""Whether this tree trains the same bits as another commit. Run it before and after a refactoring.

python tests/benchmarks/same_bits.py COMMIT

Bits differ between processors, so the other commit is run here too, once, and its result is kept.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load, save

import gptlab

ROOT = Path(__file__).resolve().parents[2]
FILES = ["tests/format-1/corpus.txt", "docs/example-plugin/example_attention/gated.py"]
FILES += [f"docs/ideas/{name}.py" for name in ("score_cap", "dense", "decaying", "schedule_free")]
SMALL = {"layers": 2, "heads": 4, "width": 32, "context": 16, "batch_size": 4, "steps": 8}
SMALL |= {"data": "corpus.txt", "vocab_size": 300, "device": "cpu", "threads": 1, "log_every": 2}
HARD = {"ffn": "moe", "pos": "rope", "optimizer": "muon", "dropout": 0.1, "grad_accum": 3}
# Long enough for attention in bands, and for the loss in several chunks.
LONG = {"context": 128, "tokenizer": "byte", "vocab_size": 8192, "steps": 4}
STACKED = {
    "layers": 4,
    "embed": "bigram+normed",
    "stack": "unet+recall",
    "attn": "gqa+window@0-2%4+value-residual+gated+canon-a",
    "ffn": "swiglu+canon-c",
    "pos": "alibi",
    "lm_head": "softcap",
    "loss": "zloss+mtp",
    "init": "zero-out",
}
CASES = {
    "baseline": {},
    "rmsnorm+swiglu": {"norm": "rmsnorm", "ffn": "swiglu"},
    **{name: {"ffn": name} for name in ("relu2", "moe", "canon-c")},
    **{f"pos={name}": {"pos": name} for name in ("rope", "alibi", "none")},
    **{name: {"block": name} for name in ("postnorm", "no-residual", "parallel")},
    **{name: {"attn": name} for name in ("window", "gated", "value-residual", "canon-a", "linear")},
    **{name: {"embed": name} for name in ("bigram", "normed")},
    **{name: {"stack": name} for name in ("looped", "unet", "recall")},
    **{name: {"loss": name} for name in ("mtp", "zloss")},
    "softcap": {"lm_head": "softcap"},
    "zero-out": {"init": "zero-out"},
    "mup": {"init": "mup", "mup_base_width": 16},
    "dyt+sgd": {"norm": "dyt", "optimizer": "sgd"},
    "gqa": {"attn": "gqa", "qk_norm": "rmsnorm"},
    "muon": {"optimizer": "muon", "schedule": "wsd"},
    "stacked": STACKED,
    "stacked-recomputed": STACKED | {"activation_checkpointing": True, "dropout": 0.1},
    "stacked-long": STACKED | LONG,
    "stacked-bf16": STACKED | LONG | {"precision": "bf16"},
    "long": LONG,
    "tiled": LONG | {"vocab_size": 16384, "lm_head": "softcap", "loss": "zloss", "steps": 2},
    "wrapped": {"attn": "gated", "gated_inner": "gqa", "plugins": ["gated.py"]},
    "scores": {"attn": "window+score-cap+gated", "plugins": ["score_cap.py"]},
    "recurrent": {"attn": "decaying+gated", "plugins": ["decaying.py"]},
    "dense": {"block": "dense", "activation_checkpointing": True, "plugins": ["dense.py"]},
    "schedule-free": {"optimizer": "schedule-free", "plugins": ["schedule_free.py"]},
    "untied": {"tie_embeddings": False, "bias": False, "seed": 3, "init_salt": 1},
    "wide": {"width": 512, "context": 32, "threads": 2},
    "two-threads": {"context": 64, "threads": 2},
    "epochs": {"steps": None, "epochs": 2, "stride": 11, "warmup": 3, "min_lr": 0},
    "dropout": {"dropout": 0.1, "activation_checkpointing": True},
    "accumulation": {"grad_accum": 3},
    "keep-best": {"keep": "best", "lr": 0.05, "min_lr": 0.05, "steps": 40, "tidy_sample": True},
    "probes": {"probe": ["gradients", "activations", "attention"]},
    "hard": HARD,
    **{name: HARD | {"precision": name} for name in ("bf16", "fp16")},
    "fine-tuned": {"init_from": "baseline", "ffn": "swiglu", "context": 8},
}


def train_all():
    def stop(event):
        if event == gptlab.events.Stepped(3):
            signal.raise_signal(signal.SIGINT)

    class Stops:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            return [stop]

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for name, settings in CASES.items():
        gptlab.train(**SMALL | settings, out=name)
    try:
        gptlab.train(**SMALL | HARD, out="resumed", plugins=[Stops()])
    except KeyboardInterrupt:
        gptlab.resume("resumed")
    flags = [f"--{key}={value}" for key, value in (SMALL | HARD).items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "-m", "gptlab_experiments", "--out=two-ranks", *flags], check=True)


def train_with(tree, folder):
    packages = os.pathsep.join(str(Path(tree, p)) for p in ("core", "variants", "experiments"))
    env = {"PYTHONPATH": packages, "WANDB_MODE": "disabled", "GPTLAB_CACHE": "cache"}
    for file in FILES:
        Path(folder, Path(file).name).write_bytes((ROOT / file).read_bytes())
    command = [sys.executable, Path(__file__).resolve(), "--train"]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def runs_of(commit):
    """Return the folder of that commit's runs, which are trained the first time."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    machine = f"{sys.prefix} {torch.__version__} {torch.cpu.get_capabilities()}"
    setup = Path(__file__).read_bytes() + machine.encode()
    mark = hashlib.sha256(archive + setup).hexdigest()[:16]
    kept = Path(tempfile.gettempdir(), f"gptlab-bits-{mark}")
    if not kept.exists():
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            Path(tree, "runs").mkdir()
            train_with(tree, Path(tree, "runs"))
            Path(tree, "runs").rename(kept)
    return kept


def outcome(folder):
    run = gptlab.Run(folder)
    # Without their metadata, to which a later release may add.
    weights = [save(load((folder / f"{n}.safetensors").read_bytes())) for n in ("model", "best")]
    files = [*weights, (folder / "sample.txt").read_bytes()]
    record = json.loads((folder / "config.json").read_bytes())
    return {
        "files": [hashlib.sha256(each).hexdigest() for each in files],
        "rows": [
            {key: value for key, value in row.items() if key != "seconds" and "perf/" not in key}
            for row in run.metrics
        ],
        "options": {k: v for k, v in run.settings.items() if k not in ("data", "init_from")},
        "record": [record[key] for key in ("name", "variants", "changes", "data")],
        "cost": run.record.cost,  # as it is read, with any keys that the other commit lacked
    }


def differences(before, after):
    """Return what differs between two folders of runs, as {run: {part: (before, after)}}."""
    found = {}
    for name in [*CASES, "resumed", "two-ranks"]:
        then, now = outcome(before / name), outcome(after / name)
        if then["rows"][0]["step"]:  # older commits did not validate a fine-tune at step 0
            now["rows"] = [row for row in now["rows"] if row["step"]]
        found[name] = {key: (then[key], now[key]) for key in now if then[key] != now[key]}
    return found


def main(commit):
    with tempfile.TemporaryDirectory() as folder:
        train_with(ROOT, folder)
        found = differences(runs_of(commit), Path(folder))
    for name, parts in found.items():
        for part, (then, now) in parts.items():
            print(f"{name}: {part} differ\n  then: {then}\n  now:  {now}")
    same = sum(not parts for parts in found.values())
    print(f"{same} of {len(found)} runs are the same as at {commit}.")
    return same < len(found)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(train_all() if sys.argv[1] == "--train" else main(sys.argv[1]))
