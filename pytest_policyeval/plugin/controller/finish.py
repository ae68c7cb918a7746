"""The end of a run: its exit code, its files and what the terminal says."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError, error_context
from pytest_policyeval.base.formatting import printable
from pytest_policyeval.plugin.eval_tools.scoring import score_run
from pytest_policyeval.plugin.options import Settings, is_dry_run, read_settings
from pytest_policyeval.reports.folder import PAGE, ResultsFolder
from pytest_policyeval.run.ledger import Ledger
from pytest_policyeval.run.recording_queue import RecordingQueue
from pytest_policyeval.schema.plan import RunPlan
from pytest_policyeval.schema.prices import Prices, read_prices

from .session import GATE, MISSED, REPLAY, UNTRUSTWORTHY

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import Gate, RunSummary


@dataclass
class Conclusion:
    code: int
    error: str | None = None
    run: "RunSummary | None" = None
    folder: str = ""
    replays: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    # What the EvalTools and the leaderboard say, each line with whether it is a failure.
    scores: list[tuple[str, bool]] = field(default_factory=list)

    def show(self, terminal: Any) -> None:
        for text in self.replays:
            terminal.write_line(f"REPLAY {printable(text)}")
        if self.error is not None:
            terminal.write_sep("=", "policyeval: no valid result", red=True, bold=True)
            for line in f"ERROR: {self.error}".splitlines():
                terminal.write_line(printable(line), red=not line.startswith(" "))
            return
        if self.run is not None:
            from pytest_policyeval.reports.terminal import contest_report, suite_report, terminal_report

            width = terminal.config.get_terminal_writer().fullwidth
            sections = [(each.name, terminal_report(each, width)) for each in self.run.evaluations]
            sections += [(each.name, suite_report(each, width)) for each in self.run.suites]
            sections += [(f"{each.name} against each adversary", contest_report(each)) for each in self.run.contests]
            for name, lines in sections:
                terminal.write_sep("=", f"policyeval: {printable(name)}", bold=True)
                for text, style in lines:
                    terminal.write_line(text, **({style: True} if style else {}))
            for text, failed in [("", False), *self.scores] if self.scores else ():
                terminal.write_line(printable(text), red=failed)
            terminal.write_line(f"\nReport: {printable(os.path.join(self.folder, PAGE))}")
        if self.unfinished:
            terminal.write_line(
                f"Skipped or left unfinished, and not reported: {printable(', '.join(self.unfinished))}", yellow=True
            )


def check_files(settings: Settings) -> None:
    """Refuse before any episode what would be refused after them."""
    _prices(settings)
    if settings.get("leaderboard") and settings.get("early_stop"):
        raise PolicyEvalError(
            "a run that stops early ends on a lucky or unlucky streak, so its rate is no score for a leaderboard. "
            "Leave out --policy-early-stop or --policy-leaderboard."
        )
    if (leaderboard := settings.path("leaderboard")) is not None:
        from pytest_policyeval.reports.leaderboard.file import check_leaderboard

        check_leaderboard(leaderboard)


def _prices(settings: Settings) -> Prices:
    path = settings.path("prices")
    return {} if path is None else read_prices(path)


def conclude(
    session: pytest.Session,
    ledger: Ledger,
    desk: RecordingQueue,
    reports: Sequence[pytest.TestReport],
    asked: bool,
    folder: ResultsFolder,
    pytest_junit: Path | None,
) -> Conclusion:
    replays = dict.fromkeys(getattr(report, REPLAY) for report in reports if hasattr(report, REPLAY))
    conclusion = Conclusion(session.exitstatus, replays=[*replays])
    try:
        if ledger.error is not None:
            raise PolicyEvalError(ledger.error)
        if is_dry_run(session.config):
            conclusion.code = UNTRUSTWORTHY if session.exitstatus else pytest.ExitCode.OK
            return conclusion
        _report(conclusion, session, ledger, desk, reports, asked, folder)
    except PolicyEvalError as error:
        conclusion.code, conclusion.error, conclusion.run = UNTRUSTWORTHY, str(error), None
    except KeyboardInterrupt:
        conclusion.code, conclusion.error, conclusion.run = UNTRUSTWORTHY, "the run was cancelled at its end.", None
    if pytest_junit is not None and pytest_junit.is_file():
        from pytest_policyeval.reports.junit import amend_pytest_junit

        output = {report.nodeid: getattr(report, MISSED) for report in reports if hasattr(report, MISSED)}
        output |= _gate_output(conclusion.run, reports, folder, session.config.invocation_params.dir)
        try:
            amend_pytest_junit(pytest_junit, conclusion.run, output, conclusion.error)
        except OSError as error:
            conclusion.code, conclusion.error = UNTRUSTWORTHY, f"{pytest_junit} could not be amended: {error}"
    return conclusion


def _report(
    conclusion: Conclusion,
    session: pytest.Session,
    ledger: Ledger,
    desk: RecordingQueue,
    reports: Sequence[pytest.TestReport],
    asked: bool,
    folder: ResultsFolder,
) -> None:
    from pytest_policyeval.reports.write import append_step_summary, write_reports
    from pytest_policyeval.results.result import Result
    from pytest_policyeval.results.summary import EvaluationSummary, RunSummary, SuiteSummary

    plan = ledger.plan or RunPlan()
    conclusion.code, stopped_at_failure = _code_of_tests(session)
    gates = _gates(reports)
    gate_failed = any(gate.status == "failed" for _, gate in gates.values())
    decided = {key for key, (_, gate) in gates.items() if gate.status != "skipped"}
    if (undecided := sorted(plan.required_gates - decided)) and not (stopped_at_failure and gate_failed):
        raise PolicyEvalError(
            f"the gate {undecided[0][1]} of {undecided[0][0]} was asked for, but was skipped or never ran."
        )
    settings = read_settings(session.config)
    prices = _prices(settings)

    def gates_of(owner: str) -> "list[Gate]":
        return [gate for (name, _), (_, gate) in sorted(gates.items()) if name == owner]

    evaluations = {}
    for each in plan.evaluations:
        rows = {role: found for role in each.checkpoints if (found := ledger.rows(each, role)) is not None}
        if len(rows) < len(each.checkpoints):
            conclusion.unfinished.append(each.name)
            continue
        results = {role: Result(found, each.rules, len(found) < each.episodes) for role, found in rows.items()}
        summary = EvaluationSummary(
            each,
            ledger.setups[each.name],
            results,
            gates_of(each.name),
            surveys=ledger.surveys(each),
            prices=prices,
            traced=bool(settings.get("traces")),
            in_gated_suite=any(gates_of(name) for name, members in plan.suites.items() if each.name in members),
        )
        evaluations[each.name] = desk.completed(summary)
    if evaluations:
        suites = [
            SuiteSummary(name, [evaluations[member] for member in members], gates_of(name))
            for name, members in plan.suites.items()
            if set(members) <= set(evaluations)
        ]
        conclusion.run = RunSummary([*evaluations.values()], conclusion.code == pytest.ExitCode.OK, suites)
        with error_context("the reports could not be written"):
            write_reports(conclusion.run, folder, desk.files_of(conclusion.run), session.config.invocation_params.dir)
        if any(each.stopped_early for each in evaluations.values()):
            scored = any(each.tools for each in plan.evaluations)
            conclusion.scores = [("The run stopped early, so it was not scored.", False)] if scored else []
        elif conclusion.unfinished or stopped_at_failure:
            conclusion.scores = (
                [("The run is incomplete, so it was not scored.", True)] if settings.get("leaderboard") else []
            )
        else:
            conclusion.scores = list(score_run(conclusion.run, folder.path, settings.path("leaderboard")))
        append_step_summary(folder)
        relative = os.path.relpath(folder.path, session.config.invocation_params.dir)
        conclusion.folder = str(folder.path) if relative.startswith("..") else relative
    elif asked and not (conclusion.replays or stopped_at_failure):
        raise PolicyEvalError(
            "nothing was evaluated. Give --policy, and select a rule or gate in a module or class that is marked "
            "pytest.mark.policyeval(task=...) and is not skipped."
        )


def _code_of_tests(session: pytest.Session) -> tuple[int, bool]:
    """0 or 1, and whether pytest stopped because of failures, which xdist reports as an interruption."""
    status, limit = session.exitstatus, session.config.getoption("maxfail")
    stopped = bool(session.testsfailed) and ((bool(limit) and session.testsfailed >= limit) or bool(session.shouldstop))
    if stopped and status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED):
        return pytest.ExitCode.TESTS_FAILED, True
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return max(status, int(session.testsfailed > 0)), False
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise PolicyEvalError(
            "no test was selected, so nothing was evaluated. Check the paths, and -k or -m. "
            "A marker needs a rule or a gate under it."
        )
    raise PolicyEvalError("pytest stopped before the run was complete, for the reason that it prints.")


def _gates(reports: Sequence[pytest.TestReport]) -> "dict[tuple[str, str], tuple[str, Gate]]":
    """(evaluation, gate's name) -> (node id, gate). If one ran twice, as under --dist each, a failure stands."""
    from pytest_policyeval.results.summary import Gate

    gates: dict[tuple[str, str], tuple[str, Gate]] = {}
    for report in reports:
        if hasattr(report, GATE) and report.outcome in ("passed", "failed", "skipped"):
            owner, name, status, message, rates, note, excused = getattr(report, GATE)
            if (owner, name) not in gates or gates[owner, name][1].status != "failed":
                gates[owner, name] = (report.nodeid, Gate(name, status, message, tuple(rates), note, excused))
    return gates


def _gate_output(
    run: "RunSummary | None", reports: Sequence[pytest.TestReport], folder: ResultsFolder, started_in: Path
) -> dict[str, str]:
    from pytest_policyeval.reports.junit import gate_output

    evaluations = {each.name: each for each in run.gated} if run else {}
    return {
        node_id: gate_output(gate, evaluations[name], folder.path, started_in) if name in evaluations else gate.message
        for (name, _), (node_id, gate) in _gates(reports).items()
    }
