"""The demonstration in docs/board.md: thirty ideas, of which three have a known gain.

    python tests/benchmarks/thirty_ideas.py FOLDER [FLAGS]

It writes the ideas into FOLDER/ideas, runs `run-exp try` on them there, and times it.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

REAL = {"rope": {"pos": "rope"}, "moe": {"ffn": "moe"}, "bigram": {"embed": "bigram"}}
"""Each gained 0.07 or more under proxy on the scorecard."""
SETTINGS = {
    **{f"placebo-{salt}": {"init_salt": salt} for salt in range(1, 7)},
    "double-lr": {"lr": 0.016},
    "rmsnorm": {"norm": "rmsnorm"},
    "relu2": {"ffn": "relu2"},
    "swiglu": {"ffn": "swiglu"},
    "dyt": {"norm": "dyt"},
    "softcap": {"lm_head": "softcap"},
    "zloss": {"loss": "zloss"},
    "no-clipping": {"grad_clip": 0},
    "no-decay": {"weight_decay": 0},
    "dropout": {"dropout": 0.1},
    "one-kv-head": {"attn": "gqa", "gqa_kv_heads": 1},
    "no-positions": {"pos": "none"},
    "parallel": {"block": "parallel"},
}
ACTIVATIONS = {
    "placebo-erf": "return 0.5 * hidden * (1 + torch.erf(hidden / 2**0.5))",
    "placebo-mirrored": "return -F.gelu(-hidden)",
    "silu": "return F.silu(hidden)",
    "relu": "return F.relu(hidden)",
    "leaks": "return F.gelu(hidden + hidden.mean(-2, keepdim=True))",
    "crashes": "return F.gelu(hidden) @ hidden",
    "hangs": "while True:\n            pass",
    "hoards": "return [torch.ones(2**25) for _ in range(10**6)]",
}
"""All of these call their variant `mine`, as copies of one template would."""
TEMPLATE = """import torch
import torch.nn.functional as F

from gptlab import Experiment, FeedForward, Variant


class Mine(FeedForward):
    def activate(self, hidden):
        {body}


experiment = Experiment({name!r}, ffn="mine", plugins=[Variant("ffn", "mine", Mine)])
"""


def write_ideas(folder):
    folder.mkdir(parents=True, exist_ok=True)
    texts = {name: TEMPLATE.format(name=name, body=body) for name, body in ACTIVATIONS.items()}
    for name, settings in (REAL | SETTINGS).items():
        texts[name] = f"import gptlab\n\nexperiment = gptlab.Experiment({name!r}, **{settings})\n"
    for name, text in texts.items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8")
    return [f"{folder.name}/{name}.py" for name in sorted(texts)]


if __name__ == "__main__":
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    ideas = write_ideas(folder / "ideas")
    command = [sys.executable, "-m", "gptlab_experiments", "try", *ideas, *flags, "--json"]
    start = time.perf_counter()
    answer = json.loads(subprocess.check_output(command, cwd=folder))
    minutes = (time.perf_counter() - start) / 60
    for idea in answer["ideas"]:
        print(f"{idea['arm']:17} {idea['decision']:8} {idea['reason']}")
    print(f"{len(ideas)} ideas, {answer['runs_trained']} runs, {minutes:.1f} minutes")
    kept = {idea["arm"] for idea in answer["ideas"] if idea["decision"] == "keep"}
    sys.exit(None if kept == set(REAL) else f"It kept {sorted(kept)}, not {sorted(REAL)}.")
