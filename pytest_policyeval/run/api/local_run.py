"""One run in this process: a coordinator and a worker, as under pytest with no other workers."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import product
from operator import methodcaller
from pathlib import Path
from threading import Event
from typing import NamedTuple

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.gates.bisection import require_no_fall
from pytest_policyeval.gates.evaluation import Evaluation, Suite
from pytest_policyeval.reports.folder import ResultsFolder
from pytest_policyeval.reports.leaderboard.file import check_leaderboard
from pytest_policyeval.results.summary import RunSummary
from pytest_policyeval.run.choosing import Choosing, Reference, choosing_plan
from pytest_policyeval.run.connection import RunStopped, local_connection
from pytest_policyeval.run.coordination.coordinator import Coordinator
from pytest_policyeval.run.eval_tools.scoring import score_run
from pytest_policyeval.run.execution.episode_source import WorkerEpisodeSource
from pytest_policyeval.run.execution.rank_worker import RankWorker
from pytest_policyeval.run.execution.timeout import TimedOut, Timeout, interrupting_signal
from pytest_policyeval.run.execution.torch_distributed import Ranks
from pytest_policyeval.run.execution.worker import Worker
from pytest_policyeval.run.planning import refuse_overwriting, stored_report
from pytest_policyeval.schema.cases.case import refuse_other_adversary
from pytest_policyeval.schema.cases.file import read_cases
from pytest_policyeval.schema.choices import BISECT_GATE, Bisection, Selection
from pytest_policyeval.schema.messages import (
    Chose,
    Declare,
    DeclareChoice,
    Fail,
    Kept,
    OnlyRecording,
    Reading,
    RecordingDone,
)
from pytest_policyeval.schema.origin import Origin
from pytest_policyeval.schema.plan import (
    BASELINE,
    POLICY,
    VERIFY_GATE,
    RunPlan,
    refuse_overlapping_seeds,
)
from pytest_policyeval.schema.prices import Prices, read_prices

from .arguments import Request, player_for
from .finished import SUITE_NAME, finished
from .local_context import LocalContext, Players, plan_contexts
from .local_gates import LocalGates, PlannedGate, plan_asked_gates

# To the ledger, all of a call's gates are one reader.
_GATES = "the gates"


class RunOutcome(NamedTuple):
    result: Evaluation | Suite
    notices: list[str]
    # The error of the first gate that was missed.
    failure: AssertionError | None


class LocalRun:
    """Plans, simulates, gates and reports one `Request`."""

    def __init__(self, request: Request, ranks: Ranks) -> None:
        self._request = request
        self._ranks = ranks
        self._folder: ResultsFolder | None = None
        record: int | Sequence[int] = 0
        if request.out is not None and ranks.rank == 0:
            self._folder = ResultsFolder(request.out)
            record = request.record
        self._coordinator = Coordinator(record, check_report=lambda report: None, videos=request.videos)
        self._connection = local_connection(self._coordinator.handle, "main")
        self._contexts: list[LocalContext] = []
        self._planned_gates: list[PlannedGate] = []
        self._prices: Prices = {}
        self._traces = False
        self._choice: Selection | Bisection | None = None
        self._ended = Event()

    def run(self) -> RunOutcome:
        with seeded_globals(0), ExitStack() as stack:
            stack.callback(self._ended.set)
            stack.callback(self._coordinator.close)
            try:
                return self._run(stack)
            except (TimedOut, RunStopped):
                raise PolicyEvalError(self._coordinator.ledger.error) from None

    def _run(self, stack: ExitStack) -> RunOutcome:
        players = self._replicas(stack)
        self._prepare(players, stack)
        plan = self._plan(self._with_choice(players, stack))
        gate_names = [gate.name for gate in self._planned_gates]
        self._ranks.agree((plan, gate_names, self._request.asked))
        # Only rank 0 writes, so its wish for traces holds for all.
        self._traces = self._ranks.gather("tracing", lambda: self._request.traces)[0]
        self._connection.send(Declare(plan))
        if self._coordinator.ledger.error is not None:
            raise PolicyEvalError(self._coordinator.ledger.error)
        worker = stack.enter_context(closing(self._make_worker(stack)))
        gates = self._run_gates(plan, worker)
        self._ranks.agree(gates.first_failure is None)
        for context in self._contexts:
            self._complete(worker, context)
        interruption = self._record(worker)
        run = self._summarise(gates)
        notices = [notice.text for gated in run.gated for notice in gated.notices]
        if self._folder is not None:
            self._coordinator.write_reports(run, self._folder, Path.cwd())
            notices += self._score(run, self._folder)
        if interruption is not None:
            raise interruption
        return RunOutcome(finished(run, self._request.is_suite), notices, gates.first_failure)

    def _replicas(self, stack: ExitStack) -> Players:
        """Return each task's players, made equal on all ranks."""
        request = self._request
        replicas: dict[int, object] = {}
        players: dict[str, dict[str, object]] = {task: {} for task in request.tasks}
        for task, (role, given) in product(request.tasks, request.players.items()):
            player = player_for(given, role, task, request.tasks)
            if id(player) not in replicas:
                replicas[id(player)] = stack.enter_context(self._ranks.replica(player))
            players[task][role] = replicas[id(player)]
        return players

    def _prepare(self, players: Players, stack: ExitStack) -> None:
        """Take the results folder, and refuse what can be refused before any episode."""
        request = self._request
        if self._folder is not None:
            for task, given in players.items():
                refuse_overwriting(stored_report(given.get(BASELINE), Path.cwd(), task), self._folder.path, "out")
            stack.callback(self._folder.release)
            self._folder.prepare()
            self._coordinator.origin = Origin.of(Path.cwd(), request.tags)
        if request.prices is not None:
            self._prices = read_prices(request.prices)
        if request.leaderboard is not None and self._folder is not None:
            check_leaderboard(request.leaderboard)

    def _with_choice(self, players: Players, stack: ExitStack) -> Players:
        """Run any selection or bisection, and return the players with what it chose."""
        request = self._request
        if request.choosing is None:
            return players
        choosing = Choosing(request.choosing, Path.cwd(), agree=self._first_ranks_value)
        first = {task: {**given, POLICY: choosing.sources[0].checkpoint} for task, given in players.items()}
        contexts = {}
        for context in plan_contexts(request, first, self._ended):
            given = players[context.plan.task].get(BASELINE)
            candidates = choosing.players(context.plan, None if given is None else Reference(given, Path.cwd()))
            plan = choosing_plan(context.plan)
            sources = {role: source for role, source in context.sources.items() if role != BASELINE}
            contexts[plan.name] = replace(context, plan=plan, sources=sources, candidates=candidates)
        plans = tuple(context.plan for context in contexts.values())
        self._connection.send(DeclareChoice(plans))
        with closing(self._make_worker(stack)) as worker:
            policy, baseline, self._choice = choosing.run(
                plans,
                [context.candidates for context in contexts.values()],
                lambda batches: worker.rows_by_batch(contexts[batches[0].evaluation], batches),
            )
        self._connection.send(Chose(self._choice))
        chosen = {role: source.checkpoint for role, source in ((POLICY, policy), (BASELINE, baseline)) if source}
        return {task: {**given, **chosen} for task, given in players.items()}

    def _first_ranks_value(self, key: str, own: str) -> str:
        return self._ranks.gather(key, lambda: own)[0]

    def _plan(self, players: Players) -> RunPlan:
        request = self._request
        self._contexts = plan_contexts(request, players, self._ended)
        plans = tuple(context.plan for context in self._contexts)
        names = tuple(plan.name for plan in plans)
        suites = {}
        if request.is_suite:
            suites[SUITE_NAME] = names
        self._planned_gates = self._plan_gates(RunPlan(plans, suites=suites))
        refuse_overlapping_seeds(plans)
        if len(set(names)) < len(names):
            raise PolicyEvalError("two evaluations have one name. Rename a task or a split.")
        readers = {}
        if request.episode_options.early_stop:
            if not self._planned_gates:
                raise PolicyEvalError("early_stop stops once the gates are decided, and there is none. Add gates=.")
            readers = dict.fromkeys(names, frozenset([_GATES]))
        if request.is_suite and SUITE_NAME in names:
            raise PolicyEvalError(f"the name {SUITE_NAME} stands for all the tasks together. Rename that task.")
        return RunPlan(plans, readers=readers, suites=suites)

    def _plan_gates(self, run: RunPlan) -> list[PlannedGate]:
        request = self._request
        first = run.evaluations[0].name
        may_have_margins = {plan.name: request.tasks[plan.task]._may_have_margins for plan in run.evaluations}
        gates = plan_asked_gates(request.asked, run, may_have_margins)
        if isinstance(self._choice, Bisection):
            gates.append(PlannedGate(BISECT_GATE, partial(require_no_fall, self._choice), first))
        if request.cases is not None:
            gates += _plan_case_gates(request.cases, run)
        for name, function in request.gates.items():
            if request.is_suite:
                gates.append(PlannedGate(name, function, SUITE_NAME, is_on_suite=True))
            else:
                gates.append(PlannedGate(name, function, first))
        return gates

    def _make_worker(self, stack: ExitStack) -> Worker:
        seconds = self._request.job_options.timeout
        interrupt = None
        if seconds is not None:
            interrupt = stack.enter_context(interrupting_signal())
        timeout = Timeout(seconds, self._stop, "timeout", interrupt)
        if self._ranks.size > 1:
            return RankWorker(self._connection, timeout, self._ranks, traces=self._traces)
        return Worker(self._connection, timeout, traces=self._traces)

    def _stop(self, reason: str) -> None:
        self._connection.send(Fail(reason))
        self._connection.stopped = reason

    def _run_gates(self, run: RunPlan, worker: Worker) -> LocalGates:
        gates = LocalGates(run, WorkerEpisodeSource(worker, self._contexts, known={}))
        if self._request.asked.verify:
            for context in self._contexts:
                # Rank 0's verdict holds for all, so that they go on alike.
                verdicts = self._ranks.gather("verifying", partial(worker.verify, context))
                gates.note_verdict(context.plan.name, VERIFY_GATE, verdicts[0])
        for gate in self._planned_gates:
            gates.run(gate)
        for plan in run.evaluations:
            self._connection.send(Reading(plan.name, None, running=False))
        return gates

    def _complete(self, worker: Worker, context: LocalContext) -> None:
        """Simulate the episodes that the report holds, where no gate has asked for them."""
        kept = self._connection.call(Kept(context.plan.name))
        if not isinstance(kept, int):
            raise RunStopped(self._connection.stopped)
        worker.rows(context, context.plan.batches(range(kept)), POLICY)
        for sweep in context.plan.sweeps:
            worker.rows(context, context.plan.swept_batches(sweep), POLICY)
        worker.forget_rows()

    def _record(self, worker: Worker) -> KeyboardInterrupt | None:
        """Make the recordings, and return any Ctrl-C, which must wait until the reports are written."""
        self._connection.send(OnlyRecording(finished_tests=0))
        try:
            for context in self._contexts:
                if worker.has_recording_jobs(context.plan):
                    worker.record_all(context)
        except (PolicyEvalError, TimedOut, RunStopped) as error:
            self._coordinator.stop_recording(str(error))
        except KeyboardInterrupt as interruption:
            return interruption
        finally:
            self._connection.send(RecordingDone())
        return None

    def _summarise(self, gates: LocalGates) -> RunSummary:
        if self._coordinator.ledger.error is not None:
            raise PolicyEvalError(self._coordinator.ledger.error)
        passed = gates.first_failure is None
        run, _ = self._coordinator.summarise(gates.gates, passed=passed, prices=self._prices, traced=self._traces)
        assert run is not None
        return run

    def _score(self, run: RunSummary, folder: ResultsFolder) -> list[str]:
        """Run the tools and append to the leaderboard. Returns what went wrong."""
        if not any(each.stopped_early for each in run.evaluations):
            return [line.text for line in score_run(run, folder.path, self._request.leaderboard) if line.failed]
        if self._request.tools:
            return ["The run stopped early, so it was not scored."]
        return []


def _plan_case_gates(cases_file: Path, run: RunPlan) -> list[PlannedGate]:
    """Return a gate for each pinned case."""
    plans = {plan.name: plan for plan in run.evaluations}
    gates = []
    for case in read_cases(cases_file, {name: plan.conditions for name, plan in plans.items()}):
        adversary = plans[case.evaluation].adversary
        refuse_other_adversary(case, [adversary.label if adversary else None])
        gates.append(PlannedGate(case.gate_name, methodcaller("_require_case", case), case.evaluation))
    return gates
