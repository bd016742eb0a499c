"""What all plots share: their look, each arm's colour, and how they are saved."""

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from gptlab.support import atomic_write, strip_control_characters

Colours = Mapping[str, Any]
"""By an arm's name."""

MARGIN = "#e8eef7"
_WIDE_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "Microsoft YaHei")
_INSTALLED = {font.name for font in font_manager.fontManager.ttflist}
_STYLE: Any = {
    "text.parse_math": False,  # names are the user's, dollar signs and all
    "text.usetex": False,
    "font.family": ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in _INSTALLED)],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "figure.labelsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
styled = matplotlib.rc_context(_STYLE)


def colours_of(names: Iterable[str]) -> Colours:
    """The first is the control's."""
    palettes: Any = [matplotlib.colormaps[name] for name in ("tab10", "Dark2", "tab20b")]
    others = itertools.cycle([colour for palette in palettes for colour in palette.colors])
    return dict(zip(dict.fromkeys(names), itertools.chain(["black"], others), strict=False))


def panels(
    count: int, across: int, width: float, height: float, **shared: Any
) -> tuple[Figure, Any]:
    """A figure, and its axes row by row."""
    columns, rows = min(count, across), math.ceil(count / across)
    figure = Figure(figsize=(columns * width, rows * height + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).flatten()
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def short(name: str, most: int = 48) -> str:
    name = strip_control_characters(" ".join(name.split()))
    return name if len(name) <= most else f"{name[: most - 18]}…{name[-17:]}"


def legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    if lines:  # given in full, or a name that starts with an underscore would be hidden
        names = [*map(short, lines)]
        across = max(1, int(figure.get_figwidth() / (0.7 + 0.075 * max(map(len, names)))))
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(names) / across))
        figure.legend([*lines.values()], names, loc="outside upper left", ncols=across)


def in_thousands(axes: Axes) -> None:
    """400k and 2G, for an axis of counts."""
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("x", nbins=5)


@styled
def save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)
