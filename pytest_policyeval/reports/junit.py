"""This module writes junit.xml, and adds the same facts to pytest's own `--junitxml` file."""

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

from .json_values import nan_to_none
from .wording import violation_bound
from .write import PAGE

# GitLab, Jenkins and GitHub Actions name the job's directory in these variables.
_WORKSPACE_VARIABLES = ("CI_PROJECT_DIR", "WORKSPACE", "GITHUB_WORKSPACE")
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(run: RunSummary, results: Path, started_in: Path) -> str:
    """Return the text of junit.xml: a test suite for each evaluation, and a case for each gate.

    Args:
        run: The finished run.
        results: The results folder, which holds the attachments.
        started_in: The directory that attachments' paths start from outside a CI job.
    """
    root = ElementTree.Element("testsuites", name="policyeval")
    for evaluation in run.gated:
        cases = [_test_case(gate, evaluation, results, started_in) for gate in evaluation.gates]
        suite = TestSuite(evaluation.name, cases, properties=_properties(evaluation)).build_xml_doc()
        # Jenkins's schema has no such attribute.
        del suite.attrib["disabled"]
        root.append(suite)
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    ElementTree.indent(root)
    return _serialise(root)


def _test_case(gate: Gate, evaluation: Gated, results: Path, started_in: Path) -> TestCase:
    output = gate_output(gate, evaluation, results, started_in)
    case = TestCase(gate.name, classname=evaluation.name, stdout=output)
    if gate.status == FAILED:
        case.add_failure_info(gate.message or FAILED, gate.message)
    elif gate.status != PASSED:
        case.add_skipped_info(gate.message or SKIPPED)
    return case


def gate_output(gate: Gate, evaluation: Gated, results: Path, started_in: Path) -> str:
    """Return a gate's message and, if it failed, its attachments.

    Args:
        gate: The gate.
        evaluation: The evaluation or suite that it judged.
        results: The results folder, which holds the attachments.
        started_in: The directory that attachments' paths start from outside a CI job. In one,
            they start from the job's workspace.
    """
    if gate.status != FAILED:
        return gate.message
    workspace = _ci_workspace() or started_in
    # A message must not be read as an attachment.
    lines = [gate.message.replace("[[ATTACHMENT|", "[ [ATTACHMENT|")]
    for name in _attachments(evaluation):
        path = Path(os.path.relpath(results / name, workspace)).as_posix()
        # These characters would end the attachment early.
        if not re.search(r"[|\]\r\n]", path):
            lines.append(f"[[ATTACHMENT|{path}]]")
    return "\n".join(lines)


def _ci_workspace() -> str | None:
    for variable in _WORKSPACE_VARIABLES:
        if os.environ.get(variable):
            return os.environ[variable]
    return None


def _attachments(evaluation: Gated) -> list[str]:
    # GitLab shows only the first attachment, so that is the page, which plays every recording.
    names = [PAGE]
    members = evaluation.members if isinstance(evaluation, SuiteSummary) else [evaluation]
    for member in members:
        for recording in member.all_recordings:
            names += [recording.files[kind] for kind in ("mp4", "mcap") if kind in recording.files]
    return names


def amend_pytest_junit(path: Path, run: RunSummary | None, output: Mapping[str, str], error: str | None) -> None:
    """Add policyeval's results to the file that pytest wrote for `--junitxml`.

    Args:
        path: The file, which is rewritten.
        run: The run whose counts become properties, or None if there is no result.
        output: Text to add to each test's output, by node id.
        error: Why the run cannot be trusted, if it cannot. It becomes a test case of its own.
    """
    root = ElementTree.parse(path).getroot()
    suite = next(root.iter("testsuite"))
    if run is not None:
        _add_properties(suite, run)
    _add_output(suite, output)
    if error is not None:
        _add_error_case(suite, error)
    with replacing(path) as draft:
        draft.write_text(_serialise(root), encoding="utf-8")


def _add_properties(suite: ElementTree.Element, run: RunSummary) -> None:
    properties = suite.find("properties")
    if properties is None:
        properties = ElementTree.Element("properties")
        suite.insert(0, properties)
    for evaluation in run.gated:
        for name, value in _properties(evaluation).items():
            ElementTree.SubElement(properties, "property", name=f"{evaluation.name}.{name}", value=value)


def _add_output(suite: ElementTree.Element, output: Mapping[str, str]) -> None:
    cases_by_name: dict[str, list[ElementTree.Element]] = {}
    for case in suite.iter("testcase"):
        cases_by_name.setdefault(case.get("name", ""), []).append(case)
    for node_id, text in output.items():
        address, bracket, parameters = node_id.partition("[")
        file, *classes, name = address.split("::")
        classname = ".".join([file.removesuffix(".py").replace("/", "."), *classes])
        for case in cases_by_name.get(name + bracket + parameters, ()):
            # Only the end is compared, because --junit-prefix goes in front.
            if not f".{case.get('classname')}".endswith(f".{classname}"):
                continue
            element = case.find("system-out")
            if element is None:
                element = ElementTree.SubElement(case, "system-out")
            element.text = f"{element.text or ''}{text}\n"


def _add_error_case(suite: ElementTree.Element, error: str) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname="policyeval", name="valid result")
    ElementTree.SubElement(case, "error", message=error.partition("\n")[0]).text = error
    for total in ("tests", "errors"):
        suite.set(total, str(int(suite.get(total, 0)) + 1))


def _properties(evaluation: Gated) -> dict[str, str]:
    """Return an evaluation's numbers by name, without those that are unknown."""
    values: dict[str, object] = {}
    for role in evaluation.results:
        prefix = "" if role == POLICY else f"{role}_"
        for name, value in _role_properties(evaluation, role).items():
            values[prefix + name] = value
    comparison = evaluation.comparison
    if comparison is not None:
        values["verdict"] = comparison.verdict
        values["difference"] = comparison.difference
        values["p_value"] = comparison.p_value
        values["improved"] = len(comparison.improved)
        values["regressed"] = len(comparison.regressed)
        values["level"] = comparison.level
        if not comparison.paired:
            values["paired"] = "false"
    if evaluation.stopped_early:
        values["stopped_early"] = "true"
    if isinstance(evaluation, EvaluationSummary):
        if evaluation.plan.adversary:
            values["adversary"] = evaluation.plan.adversary.label
        for index, search in enumerate(evaluation.searches):
            values[f"search:{index}:looked"] = search.result.looked
            values[f"search:{index}:found_after"] = search.result.found_after
            values[f"search:{index}:cases"] = len(search.result.cases)
    return {name: str(value) for name, value in values.items() if nan_to_none(value) is not None}


def _role_properties(evaluation: Gated, role: str) -> dict[str, object]:
    result = evaluation.results[role]
    values: dict[str, object] = {"checkpoint": evaluation.label(role), "episodes": len(result.rows)}
    if result.success is not None:
        values["succeeded"] = result.success.count
        values["rate"] = result.success.rate
        values["low"] = result.success.low
        values["high"] = result.success.high
    if result.safe is not None:
        values["safe"] = result.safe.count
        values["violation_bound"] = violation_bound(result)
    if result.reach_avoid is not None:
        values["reach_avoid"] = result.reach_avoid.count
    certificate = evaluation.certificates.get(role)
    if certificate is not None:
        values["precision"] = certificate.precision.rate
        values["false_safe"] = certificate.false_safe.rate
    values["problems"] = len(result.problems)
    for name, mean in result.metrics.items():
        values[f"metric:{name}"] = mean.mean
        values[f"metric:{name}:low"] = mean.low
        values[f"metric:{name}:high"] = mean.high
    return values


def _serialise(root: ElementTree.Element) -> str:
    """Return the document as text, with the characters that XML forbids spelled out."""
    text = ElementTree.tostring(root, encoding="unicode")
    text = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
