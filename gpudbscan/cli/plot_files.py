"""Validates and writes the image of `--plot`. Matplotlib is imported only when one is requested."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpudbscan.cli.messages import InputError
from gpudbscan.cli.output_files import check_destination, open_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_INCHES = (9, 6)
FIGURE_DPI = 130


def check_plot(output: str, input_name: str | None = None) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if _get_image_format(output) not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {output} has no suffix of an image format; end its name in .png, .svg or .pdf")
    check_destination(output, input_name)


def write_plot(output: str, draw: Callable[[Axes], object]) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would select an interactive backend

    figure = Figure(figsize=FIGURE_INCHES, dpi=FIGURE_DPI, layout="constrained")
    draw(figure.subplots())
    image = io.BytesIO()  # some of Pillow's encoders write to the file descriptor, where short writes go undetected
    figure.savefig(image, format=_get_image_format(output), bbox_inches="tight")
    with open_output(output) as file:
        file.write(image.getbuffer())


def _get_image_format(output: str) -> str:
    return Path(output).suffix.lower().removeprefix(".")
