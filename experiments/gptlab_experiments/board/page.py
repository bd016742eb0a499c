"""A board as one self-contained HTML page, which can be sorted and filtered."""

import base64
import secrets
import tempfile
from pathlib import Path

from gptlab.support import read_errors
from gptlab_experiments.board.records import Board
from gptlab_experiments.board.table import NOTE, Row, board_rows, champion_rows, remarks
from gptlab_experiments.catalog import is_file
from gptlab_experiments.study.report.page import write_html


def write_page(path: Path, board: Board) -> None:
    """Write the board's page to `path`."""
    from gptlab_experiments.board.plot import plot_progress  # matplotlib is slow to import
    from gptlab_experiments.study.report.style import save

    with tempfile.TemporaryDirectory() as scratch:
        save(plot_progress(board), plot := Path(scratch, "progress.png"))
        png = base64.b64encode(plot.read_bytes()).decode()
    write_html(
        path,
        Path(__file__).with_name("board.html"),
        rows=board_rows(board),
        champions=[each.cells() for each in champion_rows(board)],
        sort_keys=_sort_keys,
        remarks=remarks,
        read_source=lambda row: read_source(row, board),
        note=NOTE,
        plot=png,
        nonce=secrets.token_hex(16),
    )


def read_source(row: Row, board: Board) -> dict[str, str]:
    """Return the text of each of an entry's stored Python files, by its path."""
    texts = {}
    for file in map(Path, filter(is_file, row.source)):
        # A board may come from someone else, and must not put this machine's files on a page.
        if file.is_file() and file.resolve().is_relative_to(board.folder.resolve()):
            with read_errors(file):
                texts[str(file)] = file.read_text(encoding="utf-8-sig", errors="replace")
    return texts


def _sort_keys(row: Row) -> dict[str, float | None]:
    """Return the number that each numeric column is sorted by, or None to put the row last."""
    return {
        "#": row.number,
        "Δ": row.delta,
        "interval": row.ci[1] if row.ci else None,
        "forecast": row.forecast.delta if row.forecast else None,
        "FLOPs": row.flops_ratio,
        "runs": len(row.runs),
        "time": row.seconds,
    }
