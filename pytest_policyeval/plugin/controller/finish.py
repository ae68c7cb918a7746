"""The end of a pytest run: its exit code and its files."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.plugin.keys import GATE, MISSED, REPLAY, UNTRUSTWORTHY
from pytest_policyeval.plugin.options import Settings, is_dry_run, read_settings
from pytest_policyeval.reports.folder import ResultsFolder
from pytest_policyeval.reports.write import REPORT
from pytest_policyeval.run.coordination.coordinator import Coordinator
from pytest_policyeval.run.eval_tools.scoring import ScoreLine, score_run
from pytest_policyeval.run.gate_record import GateRecord
from pytest_policyeval.schema.plan import RunPlan
from pytest_policyeval.schema.prices import Prices, read_prices

from .conclusion import Conclusion

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import Gate, RunSummary


class _TestsOutcome(NamedTuple):
    # 0 or 1.
    code: int
    stopped_at_failure: bool


class ReportedGate(NamedTuple):
    """This is a gate's record, and the test that reported it."""

    node_id: str
    record: GateRecord


def prices_of(settings: Settings) -> Prices:
    """Read the table of --policy-prices, which is empty if there is none."""
    path = settings.path("prices")
    if path is None:
        return {}
    return read_prices(path)


def pytest_junit_path(config: pytest.Config) -> Path | None:
    """Return the file that --junitxml names, if it was given."""
    given: str | None = config.getoption("xmlpath", None)
    if not given:
        return None
    return (config.invocation_params.dir / os.path.expanduser(os.path.expandvars(given))).resolve()


def conclude(
    session: pytest.Session,
    coordinator: Coordinator,
    reports: Sequence[pytest.TestReport],
    asked: bool,
    folder: ResultsFolder,
) -> Conclusion:
    """Write the reports and decide the exit code. `asked` is whether the flags promised an evaluation."""
    replays = dict.fromkeys(getattr(report, REPLAY) for report in reports if hasattr(report, REPLAY))
    conclusion = Conclusion(session.exitstatus, replays=list(replays))
    gates = reported_gates(reports)
    try:
        if coordinator.ledger.error is not None:
            raise PolicyEvalError(coordinator.ledger.error)
        if is_dry_run(session.config):
            if session.exitstatus:
                conclusion.code = UNTRUSTWORTHY
            return conclusion
        _report(conclusion, session, coordinator, gates, asked, folder)
    except PolicyEvalError as error:
        _give_up(conclusion, str(error))
    except KeyboardInterrupt:
        _give_up(conclusion, "the run was cancelled at its end.")
    pytest_junit = pytest_junit_path(session.config)
    if pytest_junit is not None and pytest_junit.is_file():
        from pytest_policyeval.reports.junit import amend_pytest_junit

        output = {report.nodeid: getattr(report, MISSED) for report in reports if hasattr(report, MISSED)}
        output |= _gate_output(conclusion.run, gates, folder, session.config.invocation_params.dir)
        try:
            amend_pytest_junit(pytest_junit, conclusion.run, output, conclusion.error)
        except OSError as error:
            _give_up(conclusion, f"{pytest_junit} could not be amended: {error}")
    return conclusion


def _give_up(conclusion: Conclusion, error: str) -> None:
    conclusion.code = UNTRUSTWORTHY
    conclusion.error = error
    conclusion.run = None


def _report(
    conclusion: Conclusion,
    session: pytest.Session,
    coordinator: Coordinator,
    gates: Sequence[ReportedGate],
    asked: bool,
    folder: ResultsFolder,
) -> None:
    from pytest_policyeval.reports.write import append_step_summary

    tests = _outcome_of_tests(session)
    conclusion.code = tests.code
    refuse_undecided_gates(coordinator.plan, gates, tests.stopped_at_failure)
    settings = read_settings(session.config)
    by_owner: dict[str, list[Gate]] = {}
    for gate in gates:
        by_owner.setdefault(gate.record.owner, []).append(gate.record.as_gate())
    conclusion.run, conclusion.unfinished = coordinator.summarise(
        by_owner,
        passed=tests.code == pytest.ExitCode.OK,
        prices=prices_of(settings),
        traced=bool(settings.get("traces")),
    )
    if conclusion.run is None:
        if asked and not (conclusion.replays or tests.stopped_at_failure):
            raise PolicyEvalError(
                "nothing was evaluated. Give --policy, and select a rule or gate in a module or class that is marked "
                "pytest.mark.policyeval(task=...) and is not skipped."
            )
        return
    started_in = session.config.invocation_params.dir
    coordinator.write_reports(conclusion.run, folder, started_in)
    if any(each.stopped_early for each in conclusion.run.evaluations):
        if any(each.tools for each in coordinator.plan.evaluations):
            conclusion.scores = [ScoreLine("The run stopped early, so it was not scored.")]
    elif conclusion.unfinished or tests.stopped_at_failure:
        if settings.get("leaderboard"):
            conclusion.scores = [ScoreLine("The run is incomplete, so it was not scored.", failed=True)]
    else:
        conclusion.scores = score_run(conclusion.run, folder.path, settings.path("leaderboard"))
    append_step_summary(folder)
    conclusion.scores += _call_finished_hook(session.config, folder.path)
    conclusion.folder = os.path.relpath(folder.path, started_in)
    if conclusion.folder.startswith(".."):
        conclusion.folder = str(folder.path)


def _call_finished_hook(config: pytest.Config, folder: Path) -> list[ScoreLine]:
    """Return the lines that say how the hook failed, if it did."""
    hook = config.hook.pytest_policyeval_finished
    if not hook.get_hookimpls():
        return []
    try:
        with error_context("pytest_policyeval_finished failed, which does not change the verdict"):
            hook(report=json.loads((folder / REPORT).read_bytes()), folder=folder)
    except PolicyEvalError as error:
        return [ScoreLine(line, failed=True) for line in str(error).splitlines()]
    return []


def refuse_undecided_gates(plan: RunPlan, gates: Sequence[ReportedGate], stopped_at_failure: bool) -> None:
    """Raise if a gate that was asked for has no verdict, unless the run stopped at a failed gate."""
    records = [gate.record for gate in gates]
    if stopped_at_failure and any(record.status == "failed" for record in records):
        return
    decided = {(record.owner, record.name) for record in records if record.status != "skipped"}
    if undecided := plan.required_gates - decided:
        owner, name = min(undecided)
        raise PolicyEvalError(f"the gate {name} of {owner} was asked for, but was skipped or never ran.")


def _outcome_of_tests(session: pytest.Session) -> _TestsOutcome:
    status = session.exitstatus
    limit = session.config.getoption("maxfail")
    reached_limit = bool(limit) and session.testsfailed >= limit
    stopped = session.testsfailed > 0 and (reached_limit or bool(session.shouldstop))
    # xdist reports stopping at a failure as an interruption.
    if stopped and status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED):
        return _TestsOutcome(pytest.ExitCode.TESTS_FAILED, stopped_at_failure=True)
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return _TestsOutcome(max(status, int(session.testsfailed > 0)), stopped_at_failure=False)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise PolicyEvalError(
            "no test was selected, so nothing was evaluated. Check the paths, and -k or -m. "
            "A marker needs a rule or a gate under it."
        )
    raise PolicyEvalError("pytest stopped before the run was complete, for the reason that it prints.")


def reported_gates(reports: Sequence[pytest.TestReport]) -> list[ReportedGate]:
    """Return each gate once, sorted. If one ran twice, as under --dist each, a failure stands."""
    gates: dict[tuple[str, str], ReportedGate] = {}
    for report in reports:
        if hasattr(report, GATE) and report.outcome in ("passed", "failed", "skipped"):
            record = GateRecord(*getattr(report, GATE))
            key = (record.owner, record.name)
            if key not in gates or gates[key].record.status != "failed":
                gates[key] = ReportedGate(report.nodeid, record)
    return [gates[key] for key in sorted(gates)]


def _gate_output(
    run: RunSummary | None, gates: Sequence[ReportedGate], folder: ResultsFolder, started_in: Path
) -> dict[str, str]:
    """Return what each gate's case prints in pytest's JUnit file, by node id."""
    from pytest_policyeval.reports.junit import gate_output

    summaries = {}
    if run is not None:
        summaries = {each.name: each for each in run.gated}
    output = {}
    for node_id, record in gates:
        output[node_id] = record.message
        if record.owner in summaries:
            output[node_id] = gate_output(record.as_gate(), summaries[record.owner], folder.path, started_in)
    return output
