"""Records as a bar chart of each row's speedup over its fastest baseline."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import NullLocator

from benchmarks.cases import Record
from benchmarks.report import compute_geometric_mean, format_duration, format_number, format_speedup, group_by_table

FASTER_COLOR, SLOWER_COLOR = "#1f77b4", "#d95f02"
TEXT_COLOR, SECONDARY_COLOR, GRID_COLOR = "#1f2328", "#656d76", "#e4e7eb"
ROW_INCHES, TITLE_INCHES, FRAME_INCHES = 0.25, 0.45, 0.9
AXIS_PADDING_FACTOR = 1.15  # the logarithmic axis extends past the longest bar, for that bar's label


def annotate_times(ax: Axes, y: float, candidate_text: str, baseline_text: str, **style: Any) -> None:
    """Two columns of text to the right of the bars."""
    transform = ax.get_yaxis_transform()
    ax.annotate(candidate_text, (1, y), (68, 0), transform, "offset points", ha="right", color=FASTER_COLOR, **style)
    ax.annotate(baseline_text, (1, y), (82, 0), transform, "offset points", color=SECONDARY_COLOR, **style)


def draw_table(ax: Axes, title: str, records: list[Record]) -> None:
    for y, record in enumerate(records):
        ratio, baseline, seconds = record.compute_speedup(), record.get_fastest_baseline(), record.candidate.seconds
        assert ratio and baseline and seconds
        ax.barh(y, ratio - 1, left=1, height=0.66, color=FASTER_COLOR if ratio >= 1 else SLOWER_COLOR)
        end = (max(ratio, 1), y)
        ax.annotate(
            format_speedup(record), end, (4, 0), textcoords="offset points", va="center_baseline", weight="bold"
        )
        baseline_text = f"{baseline.name} {format_duration(baseline.seconds) if baseline.seconds else baseline.failure}"
        annotate_times(ax, y, format_duration(seconds), baseline_text, va="center_baseline")

    names = ["{}  ({:,} × {:,})".format(record.name, *record.shape) for record in records]
    ax.set_yticks(range(len(records)), names)
    ax.set_ylim(len(records) - 0.4, -0.6)
    mean = compute_geometric_mean(records)
    ax.set_title(title, loc="left", weight="bold", size=10.5)
    ax.set_title(
        f"geometric mean {format_number(mean[0])}×" if mean else "", loc="right", size=9, color=SECONDARY_COLOR
    )
    ax.axvline(1, color=TEXT_COLOR, linewidth=0.8)
    ax.grid(axis="x", color=GRID_COLOR)
    ax.set_axisbelow(True)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def draw_chart(records: list[Record], machine: str, path: Path) -> None:
    """Draw the rows that have a ratio, of which there must be one."""
    ratios = [ratio for record in records if (ratio := record.compute_speedup())]
    tables = group_by_table([record for record in records if record.compute_speedup()])
    height = ROW_INCHES * len(ratios) + TITLE_INCHES * len(tables) + FRAME_INCHES
    width = 8.5 + 0.07 * max(len(record.name) for record in records)
    # Names come from files, so a dollar sign in one must not start mathtext.
    with rc_context(
        {"text.parse_math": False, "font.size": 9, "text.color": TEXT_COLOR, "xtick.color": SECONDARY_COLOR}
    ):
        figure = Figure((width, height), dpi=160, layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.15, hspace=0))
        heights = [len(rows) + 0.2 for rows in tables.values()]
        axes = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for ax, (title, rows) in zip(axes, tables.items(), strict=True):
            draw_table(ax, title, rows)
        annotate_times(axes[0], -0.9, "gpudbscan", "fastest alternative", weight="bold", annotation_clip=False)

        low, high = min(*ratios, 1.1) / 1.1, max(*ratios, 3)
        high = low * (high / low) ** AXIS_PADDING_FACTOR
        steps = (1, 3) if high / low < 10**4 else (1,)
        ticks = [tick for power in range(-6, 7) for step in steps if low <= (tick := step * 10.0**power) <= high]
        bottom = axes[-1]
        bottom.set_xscale("log")
        bottom.set_xlim(low, high)
        bottom.set_xticks(ticks, [f"{format_number(tick)}×" for tick in ticks])
        bottom.xaxis.set_minor_locator(NullLocator())
        bottom.set_xlabel(f"Logarithmic scale. {machine}", color=SECONDARY_COLOR)
        figure.suptitle("gpudbscan's speed over the fastest alternative", weight="bold", size=13)
        figure.savefig(path)
