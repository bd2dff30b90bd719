"""One self-contained HTML page about a decision."""

import base64
import datetime
import io
from collections.abc import Mapping

import jinja2
from matplotlib.figure import Figure

from safe_rl import _archive
from safe_rl._version import __version__
from safe_rl.evaluation import curve
from safe_rl.evidence import Evidence
from safe_rl.gate import Decision
from safe_rl.report import plots


def write_report(
    path: _archive.PathLike, decision: Decision, evidence: Evidence, inputs: Mapping[str, str]
) -> None:
    """Write the page. `inputs` names the user's files and columns, and is shown as text."""
    label = "Gain over the logging policy" if decision.bound.relative else "Expected return"
    threshold, delta = decision.threshold, decision.bound.delta
    spec = evidence.quantity.outcome.spec
    figures = {
        "risk": plots.risk_plot(curve(evidence), threshold=threshold, label=label),
        "growth": plots.bound_by_episodes(evidence, delta, threshold, label),
        "weights": plots.weights(evidence),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("safe_rl.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"number": "{:.4g}".format, "count": "{:,.0f}".format}
    page = templates.get_template("page.html").render(
        decision=decision,
        bound=decision.bound,
        spec=spec,
        observed=spec.low + spec.span * evidence.samples.outcomes.mean(),
        may_look_again=evidence.method.bound.anytime,
        confidence=f"{100 * (1 - delta):.6g}%",
        behaviors=[f"{tag:016x}" if tag else "not declared" for tag in evidence.log.behaviors],
        images={name: _png(figure) for name, figure in figures.items()},
        inputs=inputs,
        version=__version__,
        time=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )
    _archive.write_text(path, page)


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return base64.b64encode(buffer.getvalue()).decode()
