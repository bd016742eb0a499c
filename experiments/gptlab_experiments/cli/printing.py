"""Results, on standard output."""

import itertools
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gptlab.support import (
    format_bytes,
    format_count,
    format_duration,
    is_main_process,
    strip_control_characters,
    to_json,
)
from gptlab_experiments.study.report.tables import (
    COST_HEADER,
    HEADER,
    headlines,
    protocol_line,
    text_tables,
)
from gptlab_experiments.study.verdict.answer import Answer, Rescored


def print_json(result: object) -> None:
    if is_main_process():
        print(to_json(result))


def print_text(text: str = "", end: str = "\n", exactly: bool = False) -> None:
    """A pipe often ends in a terminal too, so it gets control characters only if `exactly`."""
    if is_main_process():
        print(
            text if exactly and not sys.stdout.isatty() else strip_control_characters(text),
            end=end,
            flush=True,
        )


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 240)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()
) -> None:
    """Cells are plain text, never markup. `right` are the columns of numbers."""
    table = Table(
        box=box.SIMPLE_HEAD if any(header) else None,
        show_header=any(header),
        pad_edge=False,
        show_edge=False,
    )
    for index, name in enumerate(header):
        side: Literal["left", "right"] = "right" if index in right else "left"
        table.add_column(Text(strip_control_characters(name)), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(Text(strip_control_characters(str(cell))) for cell in row))
    if is_main_process():
        console = _console()
        if title:
            console.print(Text(strip_control_characters(title), style="bold"))
        console.print(table)
        console.print()


def print_pairs(title: str, pairs: Mapping[str, object]) -> None:
    print_table(
        title, ("", ""), [(key, value) for key, value in pairs.items() if value is not None]
    )


def number(value: float | None, format: str = ".4f") -> str | None:
    return None if value is None else f"{value:{format}}"


def print_summary(summary: Mapping[str, Any]) -> None:
    speed = format_count(summary["tokens_per_second"] or 0)
    pairs = {
        "validation loss": number(summary["val_loss"]),
        "bits per byte": number(summary["val_bpb"]),
        "training loss": number(summary["train_loss"]),
        "parameters": f"{summary['params']:,} ({summary['active_params']:,} active)",
        "trained on": f"{format_count(summary['tokens'])} tokens in {summary['steps']:,} steps",
        "time": f"{format_duration(summary['train_seconds'])} at {speed} tokens/s",
        "peak memory": format_bytes(summary["peak_memory_mb"] * 1e6),
    }
    print_pairs(f"{summary['folder']}: {summary['status']}", pairs)


def print_score(score: Mapping[str, Any]) -> None:
    names = {"loss": "loss", "perplexity": "perplexity", "bpb": "bits per byte"}
    title = f"{score['tokens']:,} tokens at context {score['context']}"
    print_pairs(title, {name: number(score[key]) for key, name in names.items()})
    if "by_position" in score:
        _print_by_position("", {"loss": score["by_position"]})


def _print_by_position(title: str, losses: Mapping[str, Sequence[float]]) -> None:
    """In stretches that double, since the loss changes most at the start."""
    longest = max(map(len, losses.values()))
    ends = [min(2**power, longest) for power in range((longest - 1).bit_length() + 1)]
    spans = [*itertools.pairwise([0, *ends])]
    header = [str(end) if end == start + 1 else f"{start + 1}–{end}" for start, end in spans]
    rows = [
        [name, *(f"{statistics.fmean(own[a:b]):.3f}" if own[a:b] else "" for a, b in spans)]
        for name, own in losses.items()
    ]
    title = f"Loss by position in the window{title and ', at '}{title}"
    print_table(title, ["", *header], rows, right=range(1, len(header) + 1))


def print_rescored(answer: Rescored) -> None:
    print_answer(answer)
    for index, table in enumerate(answer.tables):
        if losses := {each.arm: each.loss for each in answer.positions if each.table == index}:
            _print_by_position(table.title, losses)


def print_inspection(found: Mapping[str, Any]) -> None:
    total = found["params"]
    parts = [*found["parts"].items(), ("total", total), ("active", found["active_params"])]
    rows = [(name, f"{value:,}", f"{value / total:.1%}") for name, value in parts]
    print_table("Parameters", ("part", "count", "share"), rows, right=(1, 2))
    shapes = [(row["name"], " × ".join(map(str, row["shape"]))) for row in found["shapes"]]
    print_table("Shapes of one batch", ("after", "shape"), shapes)
    loss = number(found["initial_loss"]) or "too large to build here"
    pairs = {
        "untrained loss": f"{loss} (ln {found['vocab_size']:,} = {found['uniform_loss']:.4f})",
        "FLOPs per token": f"{format_count(found['flops_per_token'])} to train",
        "KV cache per token": f"{found['kv_bytes_per_token']:,} bytes",
        "steps": found["steps"],
    }
    print_pairs("Costs", pairs)
    memory = [*found["memory_parts_mb"].items(), ("total", found["memory_mb"])]
    title = f"Memory to train on {found['device']} in {found['precision']}, estimated"
    print_table(
        title, ("", ""), [(name, format_bytes(mb * 1e6)) for name, mb in memory], right=(1,)
    )
    if corpus := found["corpus"]:
        keys = ("documents", "bytes", "tokens", "distinct_tokens")
        splits = [
            (
                name,
                *(number(split[key], ",") or "" for key in keys),
                f"{ratio:.2f}" if ratio else "",
            )
            for name in ("train", "val", "test")
            if (split := corpus[name])["tokens"]
            for ratio in [(split["bytes"] or 0) / split["tokens"]]
        ]
        header = ("split", "documents", "bytes", "tokens", "distinct tokens", "bytes/token")
        print_table(f"Corpus {corpus['fingerprint']}", header, splits, right=range(1, 6))
    for split, documents in found["excerpts"].items():
        listed = [(index, "\n".join(lines)) for index, lines in enumerate(documents, start=1)]
        print_table(f"How some {split} documents begin", ("", ""), listed)


def print_bench(found: Mapping[str, Any]) -> None:
    expected = found["expected_seconds"]
    pairs = {
        "step": f"{found['step_ms']:.1f} ms",
        "speed": f"{format_count(found['tokens_per_second'])} tokens/s",
        "MFU": f"{found['mfu']:.0%} of the {format_count(found['peak_flops'])}FLOP/s measured here",
        "peak memory": format_bytes(found["peak_memory_mb"] * 1e6),
        "whole run": expected and f"{format_duration(expected)} for {found['steps']:,} steps",
    }
    where = f"{found['device']} in {found['precision']}, {found['threads']} threads"
    print_pairs(f"{format_count(found['params'])} parameters on {where}", pairs)


def print_answer(answer: Answer) -> None:
    """Verdicts and costs are one table where the terminal has room, and otherwise two."""
    header, split = [*HEADER, *COST_HEADER], len(HEADER)
    if lines := headlines(answer):
        print_text("\n".join(lines), end="\n\n")
    for table in text_tables(answer):
        needed = sum(max(map(len, column)) + 3 for column in zip(header, *table.rows, strict=True))
        if needed <= _console().width:
            print_table(table.title, header, table.rows, right=range(1, len(header)))
        else:
            print_table(table.title, HEADER, [row[:split] for row in table.rows], range(1, split))
            costs = [[row[0], *row[split:]] for row in table.rows]
            print_table("", ["arm", *COST_HEADER], costs, right=range(1, split))
        for remarks in table.remarks:
            print_text("\n  ".join(remarks))
        print_text()
    if line := protocol_line(answer):
        print_text(line)
