"""Printing results on standard output."""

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
from gptlab_experiments.downstream.scores import TaskResult
from gptlab_experiments.study.report.notes import method_notes, protocol_sentence, trend_sentences
from gptlab_experiments.study.report.tables import FORECAST_TITLE, forecast_cells, text_tables
from gptlab_experiments.study.results import EvalResults, Results


def print_json(result: object) -> None:
    """Print `result` as one line of JSON, on rank 0 only."""
    if is_main_process():
        print(to_json(result))


def print_text(text: str = "", end: str = "\n", exactly: bool = False) -> None:
    """Print `text` on rank 0, with its control characters replaced.

    With `exactly` they are kept, unless standard output is a terminal.
    """
    if is_main_process():
        print(
            text if exactly and not sys.stdout.isatty() else strip_control_characters(text),
            end=end,
            flush=True,
        )


def _console() -> Console:
    """Return a console for standard output, 240 columns wide unless that is a terminal."""
    return Console(width=None if sys.stdout.isatty() else 240)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()
) -> None:
    """Print a table of plain text, never markup. `right` lists the columns that align right."""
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
    """Print a two-column table of names and values, leaving out values that are None."""
    print_table(
        title, ("", ""), [(key, value) for key, value in pairs.items() if value is not None]
    )


def format_number(value: float | None, format: str = ".4f") -> str | None:
    """Format `value` with a format specification, or return None if it is None."""
    return None if value is None else f"{value:{format}}"


def _task_pairs(result: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the scores of a run's task as text, apart from the loss, which is shown anyway."""
    scores = (result.get("task_scores") or {}).items()
    return {k: v if isinstance(v, str) else format_number(v) for k, v in scores if k != "loss"}


def print_summary(summary: Mapping[str, Any]) -> None:
    """Print a run's final losses, size, time and memory, from its summary.json."""
    speed = format_count(summary["tokens_per_second"] or 0)
    counts = f"{summary['active_params']:,} active"
    if summary["trainable_params"] != summary["params"]:
        counts += f", {summary['trainable_params']:,} trainable"
    pairs = {
        "validation loss": format_number(summary["val_loss"]),
        "  at step 0": format_number(summary.get("initial_val_loss")),
        "  of --init-from": format_number(summary.get("source_val_loss")),
        "bits per byte": format_number(summary["val_bpb"]),
        "training loss": format_number(summary["train_loss"]),
        **_task_pairs(summary),
        "parameters": f"{summary['params']:,} ({counts})",
        "trained on": f"{format_count(summary['tokens'])} tokens in {summary['steps']:,} steps",
        "time": f"{format_duration(summary['train_seconds'])} at {speed} tokens/s",
        "peak memory": format_bytes(summary["peak_memory_mb"] * 1e6),
    }
    print_pairs(f"{summary['folder']}: {summary['status']}", pairs)


def print_score(score: Mapping[str, Any]) -> None:
    """Print the result of `run-exp eval` for one model."""
    names = {"loss": "loss", "perplexity": "perplexity", "bpb": "bits per byte"}
    title = f"{score['tokens']:,} tokens at context {score['context']}"
    title += f" and stride {score['stride']}" if "stride" in score else ""
    pairs = {name: format_number(score[key]) for key, name in names.items()}
    print_pairs(title, pairs | _task_pairs(score))
    if "by_position" in score:
        _print_by_position("", {"loss": score["by_position"]})


def print_tasks(results: Mapping[str, TaskResult]) -> None:
    """Print one model's scores on downstream tasks, and say where its accuracy is at chance."""
    rows = [
        [name, f"{each.items:,}", metric, f"{value:.4f}", format_number(each.stderrs[metric]) or ""]
        for name, each in results.items()
        for metric, value in each.metrics.items()
    ]
    print_table("", ("task", "items", "metric", "value", "standard error"), rows, right=(1, 3, 4))
    for name, result in results.items():
        if result.at_chance:
            print_text(
                f"On {name}, the accuracy is at chance, {result.chance:.0%}, as far as "
                "these items can tell. Go by log_likelihood."
            )


def _print_by_position(title: str, losses: Mapping[str, Sequence[float]]) -> None:
    """Print each model's mean loss over ranges of positions, which double in length."""
    longest = max(map(len, losses.values()))
    ends = [min(2**power, longest) for power in range((longest - 1).bit_length() + 1)]
    spans = [*itertools.pairwise([0, *ends])]
    header = [str(end) if end == start + 1 else f"{start + 1}–{end}" for start, end in spans]
    rows = [
        [name, *(f"{statistics.fmean(values[a:b]):.3f}" if values[a:b] else "" for a, b in spans)]
        for name, values in losses.items()
    ]
    title = f"Loss by position in the sequence{title and ', at '}{title}"
    print_table(title, ["", *header], rows, right=range(1, len(header) + 1))


def print_eval_results(results: EvalResults) -> None:
    """Print the result of `run-exp eval` for a study: its verdicts, and its loss by position."""
    print_results(results)
    for index, group in enumerate(results.tables):
        if losses := {each.arm: each.loss for each in results.positions if each.table == index}:
            _print_by_position(group.title, losses)


def print_inspection(result: Mapping[str, Any]) -> None:
    """Print the result of `run-exp inspect` as tables."""
    total = result["params"]
    parts = [*result["parts"].items(), ("total", total), ("active", result["active_params"])]
    if result["trainable_params"] != total:
        parts.append(("trainable", result["trainable_params"]))
    rows = [(name, f"{value:,}", f"{value / total:.1%}") for name, value in parts]
    print_table("Parameters", ("part", "count", "fraction"), rows, right=(1, 2))
    shapes = [(row["name"], " × ".join(map(str, row["shape"]))) for row in result["shapes"]]
    print_table("Shapes of one batch", ("after", "shape"), shapes)
    loss = format_number(result["initial_loss"]) or "too large to build here"
    pairs = {
        "untrained loss": f"{loss} (ln {result['vocab_size']:,} = {result['uniform_loss']:.4f})",
        "FLOPs per token": f"{format_count(result['flops_per_token'])} to train",
        "KV cache per token": f"{result['kv_bytes_per_token']:,} bytes",
        "steps": result["steps"],
    }
    print_pairs("Costs", pairs)
    memory = [*result["memory_parts_mb"].items(), ("total", result["memory_mb"])]
    title = f"Memory to train on {result['device']} in {result['precision']}, estimated"
    print_table(
        title, ("", ""), [(name, format_bytes(mb * 1e6)) for name, mb in memory], right=(1,)
    )
    if result["corpus"]:
        _print_corpus(result["corpus"])
    for split, documents in result["excerpts"].items():
        listed = [(index, "\n".join(lines)) for index, lines in enumerate(documents, start=1)]
        print_table(f"How some {split} documents begin", ("", ""), listed)


def _print_corpus(corpus: Mapping[str, Any]) -> None:
    """Print the size of each split of a corpus, from the record that a run stores of it."""
    rows = []
    for name in ("train", "val", "test"):
        split = corpus[name]
        if not split["tokens"]:
            continue
        keys = ("documents", "bytes", "tokens", "distinct_tokens")
        counts = [format_number(split[key], ",") or "" for key in keys]
        bytes_per_token = f"{split['bytes'] / split['tokens']:.2f}" if split["bytes"] else ""
        rows.append([name, *counts, bytes_per_token])
    header = ("split", "documents", "bytes", "tokens", "distinct tokens", "bytes/token")
    print_table(f"Corpus {corpus['fingerprint']}", header, rows, right=range(1, 6))


def print_bench(result: Mapping[str, Any]) -> None:
    """Print the result of `run-exp bench` as a table."""
    expected, peak = result["expected_seconds"], format_count(result["peak_flops"])
    rated = f"unknown: no rated peak for {result['card'] or result['device']} in this precision"
    if result["rated_mfu"] is not None:
        rated_peak = format_count(result["rated_peak_flops"])
        rated = f"{result['rated_mfu']:.0%} of the {result['card']}'s {rated_peak}FLOP/s"
    pairs = {
        "step": f"{result['step_ms']:.1f} ms",
        "speed": f"{format_count(result['tokens_per_second'])} tokens/s",
        "MFU": f"{result['mfu']:.0%} of the {peak}FLOP/s measured here",
        "rated MFU": rated,
        "peak memory": format_bytes(result["peak_memory_mb"] * 1e6),
        "whole run": expected and f"{format_duration(expected)} for {result['steps']:,} steps",
    }
    where = f"{result['device']} in {result['precision']}, {result['threads']} threads"
    print_pairs(f"{format_count(result['params'])} parameters on {where}", pairs)


def print_results(results: Results) -> None:
    """Print each group's verdicts and costs: in one table, or in two if the terminal is narrow."""
    if forecasts := forecast_cells(results):
        _print_cells(FORECAST_TITLE, forecasts)
    if sentences := trend_sentences(results):
        print_text("\n".join(sentences), end="\n\n")
    for table in text_tables(results):
        if fits(table.cells):
            _print_cells(table.title, table.cells)
        else:
            _print_cells(table.title, [row.verdict_cells() for row in table.rows])
            _print_cells("", [{"arm": row.arm.name} | row.cost_cells() for row in table.rows])
        for remarks in table.remarks:
            print_text("\n  ".join(remarks))
        print_text()
    for note in method_notes(results):
        print_text(note)
    if sentence := protocol_sentence(results):
        print_text(sentence)


def fits(rows: Sequence[Mapping[str, str]]) -> bool:
    """Return whether rows that map column names to text fit the terminal without wrapping."""
    columns = [[name, *(row[name] for row in rows)] for name in rows[0]]
    return sum(max(map(len, column)) + 3 for column in columns) <= _console().width


def _print_cells(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows that map column names to text, with all but the first column aligned right."""
    header = list(rows[0])
    print_table(title, header, [list(row.values()) for row in rows], range(1, len(header)))
