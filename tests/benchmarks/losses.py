"""What a head or a loss adds to a training step at a large vocabulary, on one CPU thread.

python tests/benchmarks/losses.py [ROUNDS]

The variants take turns, and each one's least CPU time counts, so a busy machine matters little.
"""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import gptlab
from gptlab.config.resolve import resolve
from gptlab.plugins import load_registry
from gptlab.tools.bench import make_step
from gptlab.training import Machine

SMOOTHING = Path(__file__).parents[2] / "docs" / "ideas" / "smoothing.py"
SHAPE = {"context": 128, "batch_size": 16, "device": "cpu", "threads": 1}
VOCABULARY = 50304
CASES = [{}, *({"lm_head": name} for name in ("softcap", "capped", "cosine"))]
CASES += [{"loss": name} for name in ("zloss", "smoothing")]


class Capped(gptlab.Head):
    def forward(self, x):
        return 15 * torch.tanh(x @ self.weight.T / 15)


class Cosine(gptlab.Head):
    def forward(self, x):
        return F.linear(10 * F.normalize(x, dim=-1), F.normalize(self.weight, dim=-1))


def cpu_seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def main(rounds=5):
    heads = [gptlab.Variant("lm-head", head.__name__.lower(), head) for head in (Capped, Cosine)]
    registry = load_registry([SMOOTHING, *heads])
    configs = [resolve([SHAPE, case], registry) for case in CASES]
    machine = Machine.choose(configs[0].machine)
    with machine.active():
        steps = [make_step(config, VOCABULARY, machine) for config in configs]
        times = [[cpu_seconds(step) for step in steps] for _ in range(int(rounds))]
    least = [min(each) for each in zip(*times, strict=True)]
    for case, seconds in zip(CASES, least, strict=True):
        print(f"{', '.join(case.values()) or 'plain'}: {seconds:.2f} s, {seconds / least[0]:.2f} ×")


if __name__ == "__main__":
    main(*sys.argv[1:])
