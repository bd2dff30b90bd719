"""The look shared by the reproduced figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.trials import Study
from safe_rl.report import plots

DEFAULT = "ours (default)"


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """A figure with that many axes."""
    rows = -(-count // columns)
    figure = Figure(figsize=(4.2 * columns, 3.3 * rows + 0.6), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for each in axes:
        each.grid(alpha=0.25)
    return figure, axes


def line(
    axes: Axes, x: Any, y: Any, label: str, names: Sequence[str], *, exact: bool = True
) -> None:
    """Ours in bold black; the thesis's exact methods dashed and its others solid."""
    ours = label == DEFAULT
    colour = "black" if ours else f"C{[n for n in names if n != DEFAULT].index(label)}"
    style = "-" if ours or not exact else "--"
    axes.plot(x, y, style, color=colour, linewidth=2.4 if ours else 1.3, label=label, marker=".")


def save(study: Study, figure: Figure, name: str) -> None:
    """Write the figure, with one legend for all its panels."""
    entries = {}
    for axes in figure.axes:
        entries |= {
            label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
    if not figure.legends:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=7, frameon=False)
    plots.save(figure, study.out / f"{name}.png")
    print(f"Wrote {study.out / name}.png", flush=True)


def sizes(least: int, most: int, count: int) -> list[int]:
    """Sample sizes, evenly spaced on a logarithmic axis."""
    return np.geomspace(least, most, count).round().astype(int).tolist()
