"""This module renders report.html.

The page needs no network, and it shows its verdict and numbers without scripts.
"""

import base64
import hashlib
import json
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_policyeval.base import formatting
from pytest_policyeval.reports import advice, cases, headline, wording
from pytest_policyeval.reports.choices import choice_lines
from pytest_policyeval.reports.sweeps import sweep_lines
from pytest_policyeval.results.summary import RunSummary

from . import charts, episodes, failure_plot, links, recordings
from .changes import changes_from_baseline
from .safety import safety_groups
from .sweeps import sweep_chart
from .training_curve import training_curve

# One script is made of these, so that each can use what the earlier ones define.
_SCRIPTS = (
    *("dom.js", "space.js", "forms.js", "painter.js", "scene.js", "orbit.js", "screen.js"),
    *("episodes.js", "grid.js", "plots.js", "player.js", "viewer.js", "table.js", "cases.js"),
    *("filters.js", "address.js"),
    "main.js",
)
_STYLES = ("page.css", "results.css", "sweeps.css", "episodes.css", "player.css", "cases.css")

# The templates can call these by name.
_HELPERS = (
    advice.next_steps,
    charts.calibration_axis,
    charts.difference_axis,
    charts.rate_axis,
    charts.reward_chart,
    failure_plot.failure_plot,
    changes_from_baseline,
    safety_groups,
    links.anchor,
    links.episode_address,
    links.linked_episodes,
    links.linked_gate_message,
    links.linked_notice,
    links.linked_text,
    recordings.case_key,
    recordings.file_links,
    cases.failed_case_lines,
    cases.search_lines,
    choice_lines,
    training_curve,
    sweep_chart,
    sweep_lines,
    headline.failed_gates,
    headline.gate_tally,
    headline.heading,
    headline.verdict_reason,
    wording.comparison_caveat,
    wording.comparison_headline,
    wording.adversary_of,
    wording.bin_range,
    wording.early_stop_phrase,
    wording.level_phrase,
    wording.safety_phrases,
    wording.strongest_phrase,
    wording.tested_facts,
    wording.metric_range,
    wording.missed_phrase,
    wording.shown_metrics,
    formatting.number,
    formatting.counted,
    formatting.percent,
)


def report_html(run: RunSummary) -> str:
    """Return the text of report.html, with its styles, script and data inside it."""
    script = '"use strict";\n' + _read_static(_SCRIPTS)
    # The page's Content-Security-Policy allows only the script with this hash.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    recorded = recordings.recording_data(run.evaluations)
    template = _environment().get_template("report.html")
    return template.render(
        run=run,
        style=Markup(_read_static(_STYLES)),
        script=Markup(script),
        script_hash=script_hash,
        data=_script_json(_evaluation_data(run, recorded)),
        scenes=_script_json(recorded.shared),
    )


def _environment() -> Environment:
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
    return environment


def _evaluation_data(run: RunSummary, recorded: recordings.RecordingData) -> list[dict[str, object]]:
    data = []
    for evaluation, its_recordings in zip(run.evaluations, recorded.evaluations, strict=True):
        data.append(episodes.episode_data(evaluation) | its_recordings)
    return data


def _script_json(data: object) -> Markup:
    """Return JSON for the page's script to read, safe to put in a script element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    # Only "<" can end a script element.
    return Markup(text.replace("<", "\\u003c"))


def _read_static(names: tuple[str, ...]) -> str:
    folder = files(__package__) / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def _printable(value: object) -> object:
    """Spell out the control characters in any text that a template inserts."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return formatting.printable(value)
    return value
