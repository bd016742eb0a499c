"""How often a protocol's verdict is the one published at 100M parameters or more.

    python tests/benchmarks/scorecard.py
    python tests/benchmarks/scorecard.py relu2 parallel --protocol standard --seeds 4

Each row is a study of its own under runs/, as a user would ask it, so an interrupted scorecard
goes on where it stopped. docs/scale.md has the result and the sources.
"""

import argparse
from typing import NamedTuple

from gptlab_experiments import run_study

SMALL = 0.02
"""A published effect under this may come out `equivalent`."""
EXPECTED = {"helps": "better", "hurts": "worse", "none": "equivalent"}

# The models that the sources changed, as near as gptlab's variants come.
LLAMA = {"norm": "rmsnorm", "ffn": "swiglu", "pos": "rope", "bias": False}
SPEEDRUN = LLAMA | {"ffn": "relu2", "qk_norm": "rmsnorm", "init": "zero-out"}
UNTIED = {"tie_embeddings": False}
ADAM = {"optimizer": "adamw"}


class Row(NamedTuple):
    grade: str
    """A has agreeing sources, B has one or a caveat, and C is disputed."""
    published: str
    delta: float | None
    change: dict
    control: dict | None = None


ROWS = {
    "rope": Row("A", "helps", -0.050, {"pos": "rope"}),
    "swiglu": Row("A", "helps", -0.017, {"ffn": "swiglu"}),
    "relu2": Row("A", "helps", -0.022, {"ffn": "relu2"}),
    "muon": Row("A", "helps", -0.065, {"optimizer": "muon"}, SPEEDRUN | ADAM),
    "value-residual": Row("B", "helps", -0.021, {"attn": "value-residual"}, SPEEDRUN | UNTIED),
    "moe": Row("A", "helps", -0.179, {"ffn": "moe", "moe_ffn": "swiglu"}, LLAMA),
    "dropout": Row("A", "hurts", 0.050, {"dropout": 0.1}),
    "sgd": Row("A", "hurts", 0.55, {"optimizer": "sgd"}, LLAMA | ADAM),
    "linear-attention": Row("B", "hurts", 0.45, {"attn": "linear"}, LLAMA),
    "looped": Row("B", "hurts", 0.03, {"stack": "looped"}, SPEEDRUN),
    "parallel": Row("A", "hurts", 0.044, {"block": "parallel"}),
    "dyt": Row("A", "hurts", 0.03, {"norm": "dyt"}),
    "no-positions": Row("B", "none", 0.005, {"pos": "none"}),
    "softcap": Row("A", "none", -0.005, {"lm_head": "softcap"}, SPEEDRUN | UNTIED),
    "zloss": Row("B", "none", None, {"loss": "zloss"}, LLAMA),
    "gated": Row("C", "helps", -0.045, {"attn": "gated"}, LLAMA),
    "postnorm": Row("C", "hurts", 0.008, {"block": "postnorm"}, LLAMA),
    "rmsnorm": Row("C", "none", 0, {"norm": "rmsnorm"}),
}


def outcome(row, verdict):
    is_small = row.delta is not None and abs(row.delta) < SMALL
    if verdict == EXPECTED[row.published] or (verdict == "equivalent" and is_small):
        return "agrees"
    is_reversed = (row.published, verdict) in (("helps", "worse"), ("hurts", "better"))
    return "reversed" if is_reversed else "misses"


def study(row, **settings):
    # Optimizers were published tuned. Every other row keeps the protocol's learning rate.
    tuned = {"tune_lr": True} if "optimizer" in row.change else {}
    answer = run_study(row.control or "baseline", row.change, **tuned, **settings)
    return answer["comparisons"][0]


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"All by default: {', '.join(ROWS)}.")
    parser.add_argument("--protocol", default="quick")
    for flag in ("data", "seed", "seeds", "max-seeds", "jobs"):
        parser.add_argument(f"--{flag}", default=argparse.SUPPRESS, help="As in run-exp study.")
    settings = vars(parser.parse_args(words))
    names, outcomes = settings.pop("rows") or ROWS, {"A or B": [], "C": []}
    for name in set(names) - ROWS.keys():
        parser.error(f"there is no row {name}")
    print("| Change | Grade | Published | Δ [95% confidence interval] | Verdict | Seeds | |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        found = study(row := ROWS[name], **settings)
        result = outcome(row, found["verdict"])
        outcomes["C" if row.grade == "C" else "A or B"].append(result)
        published = row.published + (f", {row.delta:+.3f}" if row.delta else "")
        delta = (
            "{:+.3f} [{:+.3f}, {:+.3f}]".format(found["delta"], *found["ci"]) if found["ci"] else ""
        )
        cells = name, row.grade, published, delta, found["verdict"], found["seeds"], result
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    for grade, results in outcomes.items():
        if results:
            agreed, wrong = results.count("agrees"), results.count("reversed")
            print(f"{grade}: {agreed} of {len(results)} agree, and {wrong} are reversed.")


if __name__ == "__main__":
    main()
