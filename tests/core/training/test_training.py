import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gptlab
from gptlab.config.resolve import resolve
from gptlab.data.batches import BatchOrder
from gptlab.plugins import load_registry
from gptlab.training.optim import build_schedule
from helpers import outcome_of, process, prose, rows, strict_json
from helpers.models import fresh

REGISTRY = load_registry()


def test_the_loop_equals_a_plain_one_with_a_short_last_update(tiny, registry):
    """21 windows make updates of 8, 8 and 5, the last in batches of 4 and 1."""
    text = prose(200).encode("ascii", "ignore")[: 21 * 16 + 1]
    Path("a.txt").write_bytes(text)
    del tiny["steps"]
    given = tiny | {"data": "a.txt", "split": "100/0/0", "epochs": 2, "grad_accum": 2}
    given |= {"lr": 0.01, "warmup": 2, "betas": (0.9, 0.95), "log_every": 1, "bias": False}
    run = gptlab.train(**given)

    model, ids = fresh(registry, 257, heads=4, width=32, bias=False), torch.tensor(list(text))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    rates = [0.005, 0.01, *(0.001 + 0.0045 * (1 + math.cos(math.pi * i / 4)) for i in range(1, 5))]
    order = BatchOrder.plan(resolve([given], registry), len(ids))
    for step, (rate, row) in enumerate(zip(rates, run.metrics, strict=True), start=1):
        windows = torch.stack([ids[start : start + 17] for start in order.starts(step)])
        assert len(windows) == (5 if step % 3 == 0 else 8)
        loss = F.cross_entropy(model.logits(windows[:, :-1]).mT, windows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        logged = row["train/loss"], row["train/grad_norm"], row["train/lr"]
        assert logged == pytest.approx((loss.item(), norm.item(), rate), rel=1e-4)
    torch.testing.assert_close(
        run.load().module.state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )
    assert run.summary["tokens"] == 2 * 21 * 16
    assert run.summary["val_loss"] is run.summary["val_bpb"] is None


def test_validation_and_bits_per_byte_by_hand(tiny, cli):
    documents = [prose(6, seed) for seed in range(40)]
    Path("a.txt").write_bytes("<|endoftext|>".join(documents).encode())
    run = gptlab.train(
        **tiny | {"data": "a.txt", "tokenizer": "bpe"}, split="70/20/10", dropout=0.5
    )
    counts = strict_json((run.folder / "config.json").read_text("utf-8"))["data"]
    model, first = run.load(), counts["train"]["documents"]
    for split, held in (
        ("val", documents[first:][: counts["val"]["documents"]]),
        ("test", documents[-counts["test"]["documents"] :]),
    ):
        ids = model.encode("<|endoftext|>" + "<|endoftext|>".join(held))
        nats = sum(
            F.cross_entropy(model.logits(window[:-1]), torch.tensor(window[1:]), reduction="sum")
            for window in (ids[start : start + 17] for start in range(0, len(ids) - 1, 16))
        ).item()
        expected = nats / (len(ids) - 1), nats / math.log(2) / len("".join(held).encode())
        score = cli("eval", run.folder, on=split, json=True).json
        assert (score["loss"], score["bpb"]) == pytest.approx(expected, rel=1e-5)
        if split == "val":
            assert (run.summary["val_loss"], run.summary["val_bpb"]) == pytest.approx(expected)


@pytest.mark.long
def test_one_seed_is_bit_identical_across_processes(tiny, cli):
    given = tiny | {"tokenizer": "bpe", "ffn": "moe", "dropout": 0.1, "threads": 2}
    cli(**given, out="a").ok()
    process(**given, out="b", env={"GPTLAB_CACHE": "another-cache"}).ok()
    cli(**given, out="c", seed=1).ok()
    assert outcome_of("a") == outcome_of("b") != outcome_of("c")


def test_it_learns_more_than_letter_frequencies(tiny, corpus):
    counts = Counter(corpus.read_bytes())
    unigram = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    assert (
        gptlab.train(**tiny | {"steps": 150, "eval_every": 150, "lr": 6e-3}).summary["val_loss"]
        < 0.7 * unigram
    )


def test_an_upturn_is_told_and_the_best_weights_are_kept(tiny, cli):
    Path("a.txt").write_bytes(prose(60).encode())
    given = tiny | {"data": "a.txt", "steps": 150, "eval_every": 15}
    outcome = cli(**given, split="50/50", lr=0.02, out="run", json=True)
    assert "has risen to" in outcome.err
    losses = [row["val/loss"] for row in rows("run") if "val/loss" in row]
    assert outcome.json["val_loss"] == losses[-1] > min(losses) == outcome.json["best_val_loss"]
    for weights, loss in (("last", losses[-1]), ("best", min(losses))):
        assert cli("eval", "run", weights=weights, json=True).json["loss"] == loss


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["cosine", "wsd"]),
    st.integers(1, 300),
    st.integers(0, 99),
    st.sampled_from(["", "%"]),
)
def test_a_schedule_starts_above_zero_rises_then_falls_to_its_minimum(name, steps, warmup, unit):
    config = resolve([{"schedule": name, "warmup": f"{warmup}{unit}"}], REGISTRY)
    shares = list(map(build_schedule(config, steps), range(1, steps + 1)))
    top = shares.index(max(shares))
    assert shares[: top + 1] == sorted(shares[: top + 1])
    assert shares[top:] == sorted(shares[top:], reverse=True)
    assert 0 < min(shares) <= max(shares) <= 1
    assert shares[-1] == pytest.approx(0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_tracks_full(precision, tiny):
    given = tiny | {
        "ffn": "moe",
        "pos": "rope",
        "norm": "rmsnorm",
        "optimizer": "muon",
        "lr": 0.003,
    }
    half, full = (
        gptlab.train(**given, precision=p).summary["val_loss"] for p in (precision, "fp32")
    )
    assert half != full
    assert half == pytest.approx(full, abs=0.02)


@pytest.mark.slow
def test_a_run_works_without_a_compiler(tiny, tmp_path):
    env = {
        "CXX": str(tmp_path / "no-compiler"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }
    outcome = process(**tiny | {"layers": 1}, compile=True, out="a", env=env).ok()
    assert "continues without it" in outcome.err
    assert outcome_of("a") == outcome_of(gptlab.train(**tiny | {"layers": 1}).folder)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize(
    "variants", [{}, {"ffn": "moe", "pos": "rope", "attn": "gqa", "norm": "rmsnorm"}]
)
def test_a_compiled_runs_checkpoint_resumes_without_compiling(variants, tiny, capsys):
    from helpers import InterruptAt

    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny | variants, compile=True, out="a", plugins=[InterruptAt(4)])
    assert "continues without it" not in capsys.readouterr().err
    resumed, eager = gptlab.resume("a", compile=False), gptlab.train(**tiny | variants)
    assert resumed.summary["val_loss"] == pytest.approx(eager.summary["val_loss"], abs=1e-3)


def test_a_last_step_that_changes_nothing_is_no_upturn(tiny, cli):
    assert "upward" not in cli(**tiny | {"eval_every": 1}, min_lr=0).ok().err
