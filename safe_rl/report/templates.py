"""Filling in a page's template. Every value is escaped, so that a user's text stays text."""

import base64
import datetime
import io
from collections.abc import Mapping
from typing import Any

import jinja2
from matplotlib.figure import Figure

from safe_rl._version import __version__


def render(name: str, figures: Mapping[str, Figure], **variables: Any) -> str:
    """Return a page, whose template also gets `images`, `version` and `time`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safe_rl.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "number": "{:.4g}".format,
        "rough": "{:.2g}".format,
        "signed": "{:+.3g}".format,
        "percent": "{:.1%}".format,
        "count": "{:,.0f}".format,
    }
    return environment.get_template(name).render(
        **variables,
        images={name: _as_base64_png(figure) for name, figure in figures.items()},
        version=__version__,
        time=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _as_base64_png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return base64.b64encode(buffer.getvalue()).decode()
