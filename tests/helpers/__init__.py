"""What many tests share."""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "example-plugin" / "example_attention"
IDEAS = sorted((ROOT / "docs" / "ideas").glob("*.py"))
RUN_EXP = [sys.executable, "-m", "gptlab_experiments"]
TINY = {"layers": 2, "heads": 4, "width": 32, "context": 16, "batch_size": 4, "steps": 6}
TINY |= {"tokenizer": "byte", "device": "cpu", "eval_every": 3}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals or forks")

WORDS = "the a cat dog sat ran on under mat tree red old 猫 今日は café and then slept".split()  # noqa: SIM905


def prose(words, seed=0):
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice("       \n") for _ in range(words)) + "end."


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return strict_json(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert not self.out
        for phrase in phrases:
            assert phrase in self.err
        return self


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def words_of(words, flags):
    spelt = [f"--{k.replace('_', '-')}" + ("" if v is True else f"={v}") for k, v in flags.items()]
    return [*map(str, words), *spelt]


def start(*words, env=None, command=RUN_EXP, **flags):
    """run-exp in a process of its own."""
    return subprocess.Popen(
        [*command, *words_of(words, flags)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | (env or {}),
    )


def finish(process, seconds=900):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)


def process(*words, **options):
    return finish(start(*words, **options))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def rows(folder):
    text = Path(folder, "metrics.jsonl").read_text(encoding="utf-8")
    return [strict_json(line) for line in text.splitlines()]


def outcome_of(folder):
    """What must be bit-identical: the weights, and every metric but timings and memory."""
    untimed = [
        {key: value for key, value in row.items() if key != "seconds" and "perf/" not in key}
        for row in rows(folder)
    ]
    return untimed, [Path(folder, f"{n}.safetensors").read_bytes() for n in ("model", "best")]


def zero_a_stretch(path):
    """As a power cut or a failed copy leaves one, with the length unchanged."""
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-20] + bytes(16) + content[-4:])


class InterruptAt:
    """A plugin that presses Ctrl-C after some steps."""

    def __init__(self, *steps):
        import signal

        import gptlab

        def listen(event):
            if isinstance(event, gptlab.events.Stepped) and event.step in steps:
                signal.raise_signal(signal.SIGINT)

        self.gptlab_listeners = gptlab.hookimpl(specname="gptlab_listeners")(lambda: [listen])


TANGLED = {
    "layers": 4,
    "embed": "normed",
    "stack": "unet",
    "block": "dense",
    "attn": "gqa+window@0-2%4+value-residual+value-embedding+gated+canon-a",
    "ffn": "shared+canon-c",
    "pos": "rope",
    "lm_head": "softcap",
    "loss": "zloss+mtp",
}
"""With IDEAS: every way in which parts pass values, read ids, share modules and keep state."""

HOOKED = {
    "curriculum": {"attn": "span-ramp+document", "optimizer": "ademamix+ema"},
    "balanced": {"ffn": "loss-free", "linear": "lora", "freeze": "embed+pos", "block": "hyper"},
    "ramped": {"sampler": "length-ramp", "attn": "delta-net@1", "linear": "low-rank@0"},
    "routed": {"sampler": "batch-ramp", "ffn": "depths", "optimizer": "muon+ema"},
}
"""With IDEAS: between them, every hook for ideas about training and data."""
