"""Installed fonts for the characters that Matplotlib's default font lacks, such as Chinese and Japanese ones."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

# These fonts map every character to a box.
_PLACEHOLDER_FONT_PATTERN = re.compile(r"last ?resort", re.IGNORECASE)


def find_missing_glyphs(figure: Figure) -> set[int]:
    """Return the code points in the text of `figure` that no font of Matplotlib's `font.family` setting has."""
    code_points = {ord(character) for text in figure.findobj(Text) for character in text.get_text()} - {ord("\n")}
    return code_points.difference(*(font.get_charmap() for font in _load_selected_fonts()))


def find_fallback_families(code_points: set[int]) -> list[str]:
    """Return installed font families that together cover as many of `code_points` as possible, sans-serif first."""
    families = []
    entries = [entry for entry in fontManager.ttflist if not _PLACEHOLDER_FONT_PATTERN.search(entry.name)]
    for entry in sorted(entries, key=lambda entry: ("Sans" not in entry.name, "Mono" in entry.name, entry.name)):
        if not code_points:
            break
        # Matplotlib's cached font list can name a file that has been uninstalled.
        if entry.style == "normal" and entry.name not in families and Path(entry.fname).is_file():
            font = FT2Font(entry.fname, face_index=entry.index)
            if covered := {code_point for code_point in code_points if font.get_char_index(code_point)}:
                families.append(entry.name)
                code_points = code_points - covered
    return families


def has_only_truetype_fonts() -> bool:
    """Return whether all fonts of `font.family` have TrueType outlines. A font with CFF outlines has no points."""
    tables = [font.get_sfnt_table("maxp") for font in _load_selected_fonts()]
    return all(table and table["maxPoints"] for table in tables)


def _load_selected_fonts() -> list[FT2Font]:
    return [get_font(findfont(FontProperties(family=[family]))) for family in mpl.rcParams["font.family"]]
