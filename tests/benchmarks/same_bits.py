"""Whether this tree trains the same bits as another commit. Run it before and after a refactoring.

python tests/benchmarks/same_bits.py COMMIT

Bits differ between processors, so the other commit is run here too, once, and its result is kept.
That needs its own dependencies: for the first release, `pip install cyclopts`.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load, save

ROOT = Path(__file__).resolve().parents[2]
SMALL = {"layers": 2, "heads": 4, "width": 32, "context": 16, "batch_size": 4, "steps": 8}
SMALL |= {"data": "corpus.txt", "vocab_size": 300, "device": "cpu", "threads": 1, "log_every": 2}
HARD = {"ffn": "moe", "pos": "rope", "optimizer": "muon", "dropout": 0.1, "grad_accum": 3}
CASES = {
    "baseline": {},
    "rmsnorm+swiglu": {"norm": "rmsnorm", "ffn": "swiglu"},
    **{name: {"ffn": name} for name in ("relu2", "moe")},
    **{f"pos={name}": {"pos": name} for name in ("rope", "alibi", "none")},
    **{name: {"block": name} for name in ("postnorm", "no-residual")},
    "gqa": {"attn": "gqa", "qk_norm": "rmsnorm"},
    "muon": {"optimizer": "muon", "schedule": "wsd"},
    "gated": {"attn": "gated", "gated_inner": "gqa", "plugins": ["gated.py"]},
    "untied": {"tie_embeddings": False, "bias": False, "seed": 3, "init_salt": 1},
    "wide": {"width": 512, "context": 32, "threads": 2},
    "epochs": {"steps": None, "epochs": 2, "stride": 11, "warmup": 3, "min_lr": 0},
    "dropout": {"dropout": 0.1, "activation_checkpointing": True},
    "accumulation": {"grad_accum": 3},
    "hard": HARD,
    **{name: HARD | {"precision": name} for name in ("bf16", "fp16")},
    "fine-tuned": {"init_from": "baseline", "ffn": "swiglu", "context": 8},
}


def outcome(folder):
    def read(name):
        return Path(folder, name).read_bytes()

    record = json.loads(read("config.json"))
    options = {k: v for k, v in record["options"].items() if k not in ("data", "init_from")}
    later = {"embed": "plain", "stack": "sequential", "lm_head": "linear", "init": "gpt2"}
    later |= {"loss": "cross-entropy"}
    options = {k: v for k, v in options.items() if v != later.get(k)}  # a later release has more
    rows = [json.loads(line) for line in read("metrics.jsonl").splitlines()]
    # Without their metadata, to which a later release adds a checksum.
    weights = [save(load(read(f"{name}.safetensors"))) for name in ("model", "best")]
    return {
        "files": [hashlib.sha256(each).hexdigest() for each in (*weights, read("sample.txt"))],
        "rows": [{k: v for k, v in r.items() if k != "seconds" and "perf/" not in k} for r in rows],
        "options": options,
        "record": [record[key] for key in ("name", "variants", "changes", "cost", "data")],
    }


def train_all():
    import gptlab

    def stop(event):
        if event == gptlab.events.Stepped(3):
            signal.raise_signal(signal.SIGINT)

    class Stops:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            return [stop]

    for name, settings in CASES.items():
        gptlab.train(**SMALL | settings, out=name)
    try:
        gptlab.train(**SMALL | HARD, out="resumed", plugins=[Stops()])
    except KeyboardInterrupt:
        gptlab.resume("resumed")
    flags = [f"--{key}={value}" for key, value in (SMALL | HARD).items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "-m", "gptlab_experiments", "--out=two-ranks"]
    subprocess.run([*torchrun, *flags], check=True, stdout=sys.stderr)
    print(json.dumps({name: outcome(name) for name in [*CASES, "resumed", "two-ranks"]}))


def outcomes_of(tree):
    packages = os.pathsep.join(str(Path(tree, p)) for p in ("core", "variants", "experiments"))
    env = {"PYTHONPATH": packages, "WANDB_MODE": "disabled", "GPTLAB_CACHE": "cache"}
    with tempfile.TemporaryDirectory() as folder:
        for file in ("tests/format-1/corpus.txt", "docs/example-plugin/example_attention/gated.py"):
            Path(folder, Path(file).name).write_bytes((ROOT / file).read_bytes())
        command = [sys.executable, Path(__file__).resolve(), "--train"]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def main(commit):
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    mark = hashlib.sha256(archive + Path(__file__).read_bytes() + sys.prefix.encode()).hexdigest()
    kept = Path(tempfile.gettempdir(), f"gptlab-bits-{mark[:16]}.json")
    if not kept.exists():
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            kept.write_text(json.dumps(outcomes_of(tree)), encoding="utf-8")
    theirs, ours = json.loads(kept.read_text(encoding="utf-8")), outcomes_of(ROOT)
    wrong = [
        (name, key) for name in ours for key in ours[name] if ours[name][key] != theirs[name][key]
    ]
    for name, key in wrong:
        print(f"{name}: {key} differ\n  then: {theirs[name][key]}\n  now:  {ours[name][key]}")
    print(f"{len(ours) - len(dict(wrong))} of {len(ours)} runs are the same as at {commit}.")
    return bool(wrong)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(train_all() if sys.argv[1] == "--train" else main(sys.argv[1]))
