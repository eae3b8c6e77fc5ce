"""Users' text stays text in CSV, LaTeX, SVG, PDF and the terminal."""

import os
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from helpers import run_command, run_test_study, write_modified_card
from matplotlib.backends.backend_pdf import RendererPdf
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

import advtransfer as at
from advtransfer.report.export import format_latex
from advtransfer.report.figures import render_figure
from advtransfer.storage.files import format_csv


def test_format_csv_escapes_formulas_in_headers_and_repeated_columns():
    table = pd.DataFrame([["=a", -1.5, "@b"]], columns=["attack", "=1+1", "attack"])
    assert format_csv(table) == "attack,'=1+1,attack\n'=a,-1.5,'@b\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[12] theirs", "{}[12] theirs"),
        ("*a_b", r"{}*a\_b"),
        ("a|b<c", r"a\textbar{}b\textless{}c"),
        ("a\x1b\nb", r"a\textbackslash x1b\textbackslash nb"),
    ],
)
def test_format_latex_escapes_headers_and_cells(text, expected):
    lines = format_latex(pd.DataFrame({text: [text]}), "title").splitlines()
    assert lines.count(rf"{expected} \\") == 2


@pytest.fixture
def pdf_texts(monkeypatch):
    """The strings that are drawn into PDF files, on a machine that has only Matplotlib's own fonts."""
    texts, draw_text = [], RendererPdf.draw_text

    def record_text(renderer, gc, x, y, text, *arguments, **options):
        texts.append(text)
        draw_text(renderer, gc, x, y, text, *arguments, **options)

    monkeypatch.setattr(RendererPdf, "draw_text", record_text)
    bundled_fonts = [entry for entry in fontManager.ttflist if entry.fname.startswith(mpl.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", bundled_fonts)
    return texts


def install_font(path, characters):
    """Write a TrueType font with a triangle for each of `characters`, and register it under the stem of `path`."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyph_names = {ord(character): f"uni{ord(character):04X}" for character in characters}
    glyphs = dict.fromkeys([".notdef", *glyph_names.values()], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(glyph_names)
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular", "psName": path.stem})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    fontManager.addfont(path)


def test_figures_use_installed_fonts_for_japanese_and_chinese(tmp_path, pdf_texts):
    for name, characters in {"Japanese": "の攻撃", "Chinese": "简体", "Unused": "한"}.items():
        install_font(tmp_path / f"{name}.ttf", characters)

    def draw_figure():
        figure = Figure()
        figure.text(0, 0, "aの攻撃 简体 模")
        return figure

    contents = render_figure(draw_figure, ["svg", "pdf"])
    assert set(pdf_texts) == {r"aの攻撃 简体 \u6a21"}
    for content in contents.values():
        assert b"Japanese" in content and b"Chinese" in content and b"Unused" not in content
    assert "aの攻撃 简体 模".encode() in contents["svg"] and b"LastResort" not in contents["pdf"]
    assert b"/CIDFontType2" in contents["pdf"] and "Japanese" not in mpl.rcParams["font.family"]


def test_figures_show_control_characters_and_missing_glyphs(project, pdf_texts):
    attacks = [at.attack(name, eps="8/255").replace(name=f"攻撃\x1b{name}") for name in ("fgsm", "pgd")]
    run_test_study(victims=write_modified_card("b.yaml", "é模型.yaml"), attacks=attacks, limit=4)
    with mpl.rc_context({"font.family": "DejaVu Sans"}):
        at.write_report("run", export=True)
    svg_texts = {path.stem: "".join(ElementTree.parse(path).getroot().itertext()) for path in Path().rglob("*.svg")}
    assert r"攻撃\x1bpgd" in svg_texts["rates-1"] and r"攻撃\x1bpgd" in svg_texts["differences"]
    assert {r"\u653b\u6483\x1bpgd", r" é\u6a21\u578b.yaml"} <= set(pdf_texts)
    assert not any("攻" in text for text in pdf_texts)


def test_terminal_escapes_control_and_unencodable_characters(project, run_cli):
    run_test_study(victims=write_modified_card("b.yaml", "模\x1b[2J.yaml"), limit=2)
    process = run_command("report", "run", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252")
    assert (process.returncode, process.stderr) == (0, "") and r"\u6a21\x1b[2J.yaml" in process.stdout
    assert r"no\x1b[2J" in run_cli("report", "no\x1b[2J")[1]
