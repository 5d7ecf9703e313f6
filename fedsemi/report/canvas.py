"""The look of every plot, and its way to SVG and PDF. Margins are fixed: a layout engine draws a figure twice."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from fedsemi.report.wording import printable

INK, GREY, CLAIM = "#1b1f24", "#7a828c", "#b3261e"
# Okabe and Ito's colours come first: they stay apart for colour-blind readers. Red is kept for the claim.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#332288", "#999933"),
    *("#882255", "#8c564b", "#9467bd", "#44aa99", "#444444", "#c9b800"),
)
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    # Publishers refuse the default, Type 3.
    "pdf.fonttype": 42,
    # The same result gives the same file.
    "svg.hashsalt": "fedsemi",
    "text.parse_math": False,
    "text.hinting": "no_hinting",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "grid.color": "#e8eaed",
    "xtick.bottom": False,
    "ytick.left": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
}
# In inches.
_WIDTH, _RIGHT, _TOP, _BETWEEN, _X_LABELS, _LEGEND_ROW = 4.8, 0.2, 0.12, 0.15, 0.52, 0.19
_LEGEND_CHARACTERS, _LEGEND_KEY_CHARACTERS, _LONGEST_LABEL = 76, 7, 56
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    svg: str
    figure: Figure

    @property
    def pdf(self) -> bytes:
        content = io.BytesIO()
        with house_style():
            self.figure.savefig(content, format="pdf", metadata=dict.fromkeys(("Creator", "Producer", "CreationDate")))
        return content.getvalue()

    @property
    def inline(self) -> str:
        """Without the prolog, the group ids that would repeat, and a style rule that would reach the whole page."""
        element = self.svg[self.svg.index("<svg") :]
        return re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", element, flags=re.DOTALL)


@contextmanager
def house_style() -> Iterator[None]:
    """Plots are drawn within this, so that the user's own matplotlib settings neither apply nor change."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Text stays text, and the viewer has its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


class Canvas:
    """Panels of these heights, one above the other, over a legend."""

    def __init__(self, heights: Sequence[float] = (2.6,), left: float = 0.74, top: float = _TOP) -> None:
        self._figure, self._heights, self._left, self._top = Figure(), heights, left, top
        self._legend: dict[str, Artist] = {}
        self.panels = [self._figure.add_axes((0, 0, 1, 1)) for _ in heights]
        for panel in self.panels:
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))

    def explain(self, label: str, artists: Sequence[Artist]) -> None:
        """Give the first of these artists a line in the legend."""
        label = " ".join(printable(label).split())
        self._legend[label] = artists[0]

    def finish(self, name: str, title: str, caption: str) -> Plot:
        figure, labels = self._figure, [_shortened(label) for label in self._legend]
        columns = max(_LEGEND_CHARACTERS // (max(map(len, labels), default=0) + _LEGEND_KEY_CHARACTERS), 1)
        below = _X_LABELS + _LEGEND_ROW * math.ceil(len(labels) / columns) + 0.06
        height = self._top + sum(self._heights) + _BETWEEN * (len(self._heights) - 1) + below
        figure.set_size_inches(_WIDTH, height)
        top, width = height - self._top, _WIDTH - self._left - _RIGHT
        for panel, tall in zip(self.panels, self._heights, strict=True):
            panel.set_position((self._left / _WIDTH, (top - tall) / height, width / _WIDTH, tall / height))
            # Left to itself, matplotlib measures every tick to place these.
            panel.xaxis.set_label_coords(0.5, -0.27 / tall)
            panel.yaxis.set_label_coords(-0.55 / width, 0.5)
            top -= tall + _BETWEEN
        if labels:
            figure.legend(list(self._legend.values()), labels, loc="lower center", ncols=columns, borderaxespad=0)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=_NO_METADATA)
        return Plot(name, title, caption, text.getvalue(), figure)


def tick_decades(axis: Axis, low: float, high: float) -> None:
    """A few round values on a logarithmic axis, in plain text."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    steps = (1, 3) if high / low < 100 else (1,)
    ticks = [
        step * 10.0**power for power in range(last, first - 1, -math.ceil((last - first + 1) / 7)) for step in steps
    ]
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(_decade))
    axis.set_ticks([tick for tick in ticks if low <= tick <= high])


def _decade(value: float, _: int) -> str:
    mantissa, exponent = f"{value:.0e}".split("e")
    return f"{value:g}" if 1e-3 <= value <= 1e4 else f"{mantissa}e{int(exponent)}"


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
