"""The Matplotlib style and the file formats that all figures share."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from advtransfer.core.text import escape_character, escape_control_characters
from advtransfer.report.fonts import find_fallback_families, find_missing_glyphs, has_only_truetype_fonts

_STYLE: dict[Any, Any] = {
    # Labels contain the user's text: it is never parsed as math, and stays text in SVG so that the browser can
    # render any script.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "advtransfer",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKERS = "osD^vP"
_COLOR_COUNT = 10


def render_figure(draw_figure: Callable[[], Figure], file_formats: Sequence[str]) -> dict[str, bytes]:
    """Call `draw_figure` under the shared style, and return the file content for each of "svg" and "pdf" requested."""
    contents = {}
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # For SVG, Matplotlib only measures the text. The browser supplies the glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw_figure()
        if fallback_families := find_fallback_families(find_missing_glyphs(figure)):
            mpl.rcParams["font.family"] = [*mpl.rcParams["font.family"], *fallback_families]
            figure = draw_figure()
        if not has_only_truetype_fonts():
            mpl.rcParams["pdf.fonttype"] = 3  # Type 42 would declare the CFF outlines as TrueType
        # PDF comes last, since it may change the labels.
        for file_format in sorted(file_formats, key=lambda name: name == "pdf"):
            if file_format == "pdf" and find_missing_glyphs(figure):
                figure = draw_figure()  # the longer labels need a new layout
                _escape_missing_glyphs(figure)
            # Without a date, equal results give identical files.
            metadata = {"Date" if file_format == "svg" else "CreationDate": None, "Creator": None}
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, bbox_inches="tight", dpi=200, metadata=metadata)
            contents[file_format] = buffer.getvalue()
            # The layout takes most of the time, and the next format can reuse it.
            figure.set_layout_engine("none")
    return contents


def _escape_missing_glyphs(figure: Figure) -> None:
    """Replace each character that no installed font has with its escape sequence."""
    escapes = {code_point: escape_character(chr(code_point)) for code_point in find_missing_glyphs(figure)}
    # An axis regenerates its tick labels when it is drawn.
    for axis in figure.findobj(Axis):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if any(label.translate(escapes) != label for label in labels):
            axis.set_ticklabels([label.translate(escapes) for label in labels])
    for text in figure.findobj(Text):
        text.set_text(text.get_text().translate(escapes))


def get_color(series_index: int) -> str:
    return f"C{series_index % _COLOR_COUNT}"


def get_marker(series_index: int) -> str:
    return _MARKERS[series_index % len(_MARKERS)]


def wrap_label(text: str, width: int = 44) -> str:
    """Escape the control characters of `text`, and wrap it to at most three lines of `width` characters."""
    return "\n".join(textwrap.wrap(escape_control_characters(text), width, max_lines=3, placeholder="..."))


def format_legend_label(text: str, width: int = 44) -> str:
    # Matplotlib omits a legend label that starts with an underscore. The leading space prevents that.
    return " " + wrap_label(text, width)
