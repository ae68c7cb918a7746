"""junit.xml, and the same facts added to the file that pytest writes for `--junitxml`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.gates.pool import FAILED, PASSED, SKIPPED
from pytest_policyeval.results.summary import EvaluationSummary, Gate, Gated, RunSummary, SuiteSummary
from pytest_policyeval.schema.plan import POLICY

from .folder import PAGE
from .report_json import known
from .wording import violation_bound

_WORKSPACES = ("CI_PROJECT_DIR", "WORKSPACE", "GITHUB_WORKSPACE")
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(run: RunSummary, results: Path, started_in: Path) -> str:
    """A suite for each evaluation and a case for each gate."""
    root = ElementTree.Element("testsuites", name="policyeval")
    for evaluation in run.gated:
        cases = []
        for gate in evaluation.gates:
            output = gate_output(gate, evaluation, results, started_in)
            cases.append(case := TestCase(gate.name, classname=evaluation.name, stdout=output))
            if gate.status == FAILED:
                case.add_failure_info(gate.message or FAILED, gate.message)
            elif gate.status != PASSED:
                case.add_skipped_info(gate.message or SKIPPED)
        suite = TestSuite(evaluation.name, cases, properties=_counts(evaluation)).build_xml_doc()
        # Jenkins's schema has no such attribute.
        del suite.attrib["disabled"]
        root.append(suite)
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    ElementTree.indent(root)
    return _serialised(root)


def gate_output(gate: Gate, evaluation: Gated, results: Path, started_in: Path) -> str:
    """A gate's message and, if it failed, its attachments: paths from the CI job's workspace."""
    if gate.status != FAILED:
        return gate.message
    workspace = next(filter(None, map(os.environ.get, _WORKSPACES)), started_in)
    members = evaluation.members if isinstance(evaluation, SuiteSummary) else [evaluation]
    recordings = [recording for member in members for recording in member.recordings]
    # GitLab shows only the first, so that is the page, which plays them all.
    names = [
        PAGE,
        *(each.files[kind] for each in recordings for kind in ("mp4", "mcap") if kind in each.files),
    ]
    paths = (Path(os.path.relpath(results / name, workspace)).as_posix() for name in names)
    # A message must not pass for an attachment, and these characters would end one.
    lines = [f"[[ATTACHMENT|{path}]]" for path in paths if not re.search(r"[|\]\r\n]", path)]
    return "\n".join([gate.message.replace("[[ATTACHMENT|", "[ [ATTACHMENT|"), *lines])


def amend_pytest_junit(path: Path, run: RunSummary | None, output: Mapping[str, str], error: str | None) -> None:
    """Add each evaluation's counts, the `output` of tests by node id, and a case for a run that cannot be trusted."""
    root = ElementTree.parse(path).getroot()
    suite = next(root.iter("testsuite"))
    if run is not None:
        properties = suite.find("properties")
        if properties is None:
            suite.insert(0, properties := ElementTree.Element("properties"))
        for evaluation in run.gated:
            for name, value in _counts(evaluation).items():
                ElementTree.SubElement(properties, "property", name=f"{evaluation.name}.{name}", value=value)
    cases: dict[str, list[ElementTree.Element]] = {}
    for case in suite.iter("testcase"):
        cases.setdefault(case.get("name", ""), []).append(case)
    for node_id, text in output.items():
        address, bracket, parameters = node_id.partition("[")
        file, *classes, name = address.split("::")
        classname = ".".join([file.removesuffix(".py").replace("/", "."), *classes])
        for case in cases.get(name + bracket + parameters, ()):
            # --junit-prefix goes in front.
            if f".{case.get('classname')}".endswith(f".{classname}"):
                out = case.find("system-out")
                out = ElementTree.SubElement(case, "system-out") if out is None else out
                out.text = f"{out.text or ''}{text}\n"
    if error is not None:
        case = ElementTree.SubElement(suite, "testcase", classname="policyeval", name="valid result")
        ElementTree.SubElement(case, "error", message=error.partition("\n")[0]).text = error
        for total in ("tests", "errors"):
            suite.set(total, str(int(suite.get(total, 0)) + 1))
    with replacing(path) as draft:
        draft.write_text(_serialised(root), encoding="utf-8")


def _counts(evaluation: Gated) -> dict[str, str]:
    counts: dict[str, object] = {}
    for role, result in evaluation.results.items():
        own: dict[str, object] = {"checkpoint": evaluation.label(role), "episodes": len(result.rows)}
        if (success := result.success) is not None:
            own |= {"succeeded": success.count, "rate": success.rate, "low": success.low, "high": success.high}
        if result.safe is not None:
            own |= {"safe": result.safe.count, "violation_bound": violation_bound(result)}
        if result.reach_avoid is not None:
            own["reach_avoid"] = result.reach_avoid.count
        if (certificate := evaluation.certificates.get(role)) is not None:
            own |= {"precision": certificate.precision.rate, "false_safe": certificate.false_safe.rate}
        own["problems"] = len(result.problems)
        for name, mean in result.metrics.items():
            own |= {f"metric:{name}": mean.mean, f"metric:{name}:low": mean.low, f"metric:{name}:high": mean.high}
        counts |= {name if role == POLICY else f"{role}_{name}": value for name, value in own.items()}
    if (comparison := evaluation.comparison) is not None:
        counts |= {"verdict": comparison.verdict, "difference": comparison.difference, "p_value": comparison.p_value}
        counts |= {"improved": len(comparison.improved), "regressed": len(comparison.regressed)}
        counts["level"] = comparison.level
    if evaluation.stopped_early:
        counts["stopped_early"] = "true"
    if isinstance(evaluation, EvaluationSummary) and evaluation.plan.adversary:
        counts["adversary"] = evaluation.plan.adversary.label
    return {name: str(value) for name, value in counts.items() if known(value) is not None}


def _serialised(root: ElementTree.Element) -> str:
    text = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
