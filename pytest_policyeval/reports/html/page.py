"""report.html: one page that needs no network, and no scripts for its verdict and numbers."""

import base64
import hashlib
import json
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_policyeval.base import formatting as text
from pytest_policyeval.reports import advice
from pytest_policyeval.reports import headline as verdict
from pytest_policyeval.reports import wording as phrases
from pytest_policyeval.results.summary import RunSummary

from . import charts as html_charts
from . import episodes as html_episodes
from . import recordings as html_recordings

# One script is made of these, so that each can use what the earlier ones define.
_SCRIPTS = ("dom.js", "episodes.js", "grid.js", "plots.js", "player.js", "viewer.js", "table.js", "main.js")
_STYLES = ("page.css", "results.css", "episodes.css")

_HELPERS = (
    advice.next_steps,
    html_charts.calibration_chart,
    html_charts.difference_axis,
    html_charts.rate_axis,
    html_charts.reward_chart,
    html_recordings.file_links,
    verdict.failed_gates,
    verdict.gate_tally,
    verdict.heading,
    verdict.verdict_reason,
    phrases.comparison_caveat,
    phrases.comparison_headline,
    phrases.adversary_of,
    phrases.bin_range,
    phrases.contest_cell,
    phrases.early_stop_phrase,
    phrases.level_phrase,
    phrases.safety_phrases,
    phrases.strongest_phrase,
    phrases.tested_facts,
    phrases.metric_range,
    phrases.missed_phrase,
    phrases.shown_metrics,
    text.number,
    text.counted,
    text.episode_list,
    text.percent,
)


def report_html(run: RunSummary) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update({helper.__name__: helper for helper in _HELPERS})
    environment.filters["grouped"] = "{:,}".format
    script = '"use strict";\n' + _joined(_SCRIPTS)
    data = [
        {**html_episodes.episode_data(each), "recordings": recordings}
        for each, recordings in zip(run.evaluations, html_recordings.recording_data(run.evaluations), strict=True)
    ]
    return environment.get_template("report.html").render(
        run=run,
        style=Markup(_joined(_STYLES)),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Only "<" can end a script element.
        data=Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
    )


def _joined(names: tuple[str, ...]) -> str:
    return "\n".join((files(__package__) / "static" / name).read_text(encoding="utf-8") for name in names)


def _printable(value: object) -> object:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
