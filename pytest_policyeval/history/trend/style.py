"""This module holds the page's styles, on top of the colours and type of report.html."""

from importlib.resources import files

_OWN = """
header.column { padding-top: 22px; }
header p { margin-top: 6px; }
.notice { padding: 10px 20px; border-radius: 12px; background: var(--warn-wash); }
.notice b { margin-right: 8px; color: var(--warn); }
.legend { display: flex; flex-wrap: wrap; gap: 2px 20px; padding: 0; list-style: none; font-size: 13px; }

figcaption { font-weight: 600; }
.plot text { fill: var(--quiet); font-size: 12px; }
.grid { stroke: var(--line); }
.tick { stroke: var(--quiet); }
.join { stroke: var(--policy); stroke-width: 1.5; }
.join.unchecked { stroke-dasharray: 2 5; }
.point { color: var(--policy); }
.point.unplaced { color: var(--quiet); }
.point circle { fill: currentColor; stroke: currentColor; stroke-width: 2; }
.point.stopped circle { fill: var(--card); }
.point .range { stroke: currentColor; stroke-width: 6; opacity: 0.35; }
.change line { stroke: var(--warn); stroke-width: 2; stroke-dasharray: 5 4; }
.change text { fill: var(--warn); font-size: 16px; font-weight: 700; }

table { font-size: 14px; white-space: nowrap; }
.run .badge { display: block; width: fit-content; margin-top: 2px; }
.runs { min-width: 140px; white-space: normal; }
.remark p { max-width: min(1040px, 100vw - 90px); white-space: normal; }
.remark.changed { background: var(--warn-wash); color: var(--warn); }

.wide { display: none; }
@media (min-width: 900px) {
  .wide { display: inline; }
  .narrow { display: none; }
}
"""


def page_style() -> str:
    """Return the page's CSS."""
    shared = files("pytest_policyeval.reports.html") / "static" / "page.css"
    return shared.read_text(encoding="utf-8") + _OWN
