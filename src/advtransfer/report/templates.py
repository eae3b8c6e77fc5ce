"""The Jinja environment of the HTML pages."""

import base64
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from advtransfer.core.sizes import format_eps
from advtransfer.core.text import escape_lines
from advtransfer.report import audit_summary, audit_tables, comparison_summary, tables
from advtransfer.report.figures import render_figure
from advtransfer.report.redaction import PathRedactor
from advtransfer.storage.manifest import format_victim_name


def load_template(name: str, redactor: PathRedactor) -> jinja2.Template:
    """Return the template `name` of this package. It escapes every value, and redacts the paths in it."""

    def redact_value(value: Any) -> Any:
        # Markup is the output of a macro or a filter, whose input is redacted already.
        is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
        return escape_lines(redactor.redact_text(value)) if is_plain_text else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("advtransfer.report", "."),
        autoescape=True,
        finalize=redact_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "audit_summary": audit_summary,
        "audit_tables": audit_tables,
        "comparison_summary": comparison_summary,
    }
    environment.filters |= {
        "format_eps": format_eps,
        "format_json": partial(json.dumps, ensure_ascii=False),
        "format_measure_table": tables.format_measure_table,
        "format_percent": tables.format_percent,
        "format_quantity": tables.format_quantity,
        "format_rate_interval": tables.format_rate_interval,
        "format_victim_name": format_victim_name,
        "encode_base64": _encode_base64,
        "insert_word_breaks": lambda name: _insert_word_breaks(redact_value(name)),
        "render_svg": _render_svg,
    }
    return environment.get_template(name)


def _encode_base64(content: bytes) -> Markup:
    return Markup(base64.b64encode(content).decode())


def _insert_word_breaks(name: str) -> Markup:
    """Escape `name`, and allow a line break after each separator in it."""
    return Markup("<wbr>").join(re.split(r"(?<=[+,:/.])", name))


def _render_svg(draw_figure: Callable[[], Figure]) -> bytes:
    return render_figure(draw_figure, ["svg"])["svg"]
