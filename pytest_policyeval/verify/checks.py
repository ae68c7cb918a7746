"""`--policy-verify`: whether an evaluation's numbers can mean what they seem to."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_policyeval.arrays.action_spaces import ActionSpace
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.formatting import counted
from pytest_policyeval.gates.pool import FAILED, PASSED, Verdict
from pytest_policyeval.policies.calling.builtin import Noop, Random
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.rollout.job import Job
from pytest_policyeval.rollout.loop import Heartbeat
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.plan import ADVERSARY, POLICY
from pytest_policyeval.tasks.vector.task import TensorTask

from . import messages as findings
from .trials import START, TASK, Divergence, Timed, Trial, TrialRunner

REPLAY, ALONE, ROWS, STARTS, NOOP = "replay", "alone", "rows", "starts", "noop"
HELD, FOUND, UNCHECKED = "held", "found", "not checked"

# The first episodes that these checks look at, rounded up to whole batches.
_STARTED, _IDLED = 128, 32
# Fewer starts than this may repeat those of the batch before by chance.
_FEWEST_REPEATS = 6
_AFTER_REPLAY = "it needs episodes that replay"


class Outcome(NamedTuple):
    check: str
    status: str
    # A finding with its cure, why there was no check, or what more there is to say of one that held.
    text: str = ""


def verify(job: Job, heartbeat: Heartbeat, timed: Timed) -> list[Outcome]:
    """A server is never asked: that could change what it answers in the episodes that count."""
    served = [role for role, source in job.sources.items() if source.is_server]
    stand_ins = {role: locate("random", job.sources[role].base, job.plan.task) for role in served}
    checks = _Checks(replace(job, sources={**job.sources, **stand_ins}, cache=None), served)
    try:
        return list(checks.all(partial(TrialRunner, heartbeat=heartbeat, timed=timed)))
    except PolicyEvalError as error:
        if not (served and _is_users(error)):
            raise
        raise PolicyEvalError(f"with random actions in place of the server's, {error}") from error.__cause__


def verdict_of(outcomes: Sequence[Outcome]) -> Verdict:
    """A check that holds for one side and is not made for the other is named under both."""
    outcomes = list(dict.fromkeys(outcomes))
    found = [each for each in outcomes if each.status == FOUND]
    broken = {each.check for each in found}
    held = {each.check: each.text for each in outcomes if each.status == HELD and each.check not in broken}
    sentences = [f"{each.check}: {each.text}" for each in found]
    if held:
        sentences += [f"Held: {', '.join(f'{name} ({text})' if text else name for name, text in held.items())}."]
    reasons: dict[str, dict[str, None]] = {}
    for each in outcomes:
        if each.status == UNCHECKED:
            reasons.setdefault(each.text, {})[each.check] = None
    sentences += [f"Not checked: {' and '.join(names)}, as {reason}." for reason, names in reasons.items()]
    message = " ".join(sentences)
    if not (found or held):
        raise PolicyEvalError(f"--policy-verify could check nothing. {message} Leave the flag out.")
    return Verdict(FAILED, message) if found else Verdict(PASSED, message, note=message)


class _Checks:
    def __init__(self, job: Job, served: Sequence[str]) -> None:
        self._job, self._plan, self._served = job, job.plan, served
        local = [role for role in job.plan.checkpoints if role not in served]
        # noop and random need no checking, and are run only where nothing else would drive the task.
        self._own = [role for role in local if not job.sources[role].is_built_in] or local[:1]

    def all(self, open_bench: Callable[[Job], TrialRunner]) -> Iterator[Outcome]:
        # Each batch is run once with nothing before it, and once after the other.
        with closing(open_bench(self._job)) as bench:
            trials = {
                role: [bench.run(*batch) for batch in reversed(self._two_batches(role))][::-1]
                for role in self._own or [POLICY]
            }
        with closing(open_bench(self._job)) as self._bench:
            replays = {role: self._replay(each) for role, each in trials.items()}
            yield from replays.values()
            sound = {role: trials[role][0] for role, outcome in replays.items() if outcome.status != FOUND}
            yield self._alone(next(iter(sound.values()))) if sound else Outcome(ALONE, UNCHECKED, _AFTER_REPLAY)
            for role in self._own:
                yield self._rows(sound[role]) if role in sound else Outcome(ROWS, UNCHECKED, _AFTER_REPLAY)
            for role in self._served:
                why = f"{self._plan.players[role].label} is a server, which is neither seeded nor reset"
                yield from (Outcome(check, UNCHECKED, why) for check in (REPLAY, ROWS))
            yield self._starts(next(iter(trials.values())))
            yield self._noop()

    def _two_batches(self, role: str) -> list[tuple[BatchSpec, Sequence[int]]]:
        """Only planned episodes: a task may have no others. Where they fill one batch, the second is half of it."""
        first, second = (self._plan.batch_spec(role, number) for number in range(2))
        numbers = first.numbers
        others = (second, later) if (later := second.numbers) else (first, numbers[len(numbers) // 2 :])
        return [(first, numbers), others]

    def _replay(self, trials: Sequence[Trial]) -> Outcome:
        for trial in trials:
            if departure := self._bench.again(trial).departure:
                return self._unrepeated(departure)
        return Outcome(REPLAY, HELD, "" if self._own else "the task, under random actions")

    def _unrepeated(self, departure: Divergence) -> Outcome:
        culprit, bench = departure.culprit, self._bench
        if culprit in (START, TASK) and _on_gpu(bench.simulation.device):
            why = f"the task runs on a GPU, which need not repeat itself (episode {departure.episode} did not)"
            return Outcome(REPLAY, UNCHECKED, why)
        if departure.slight and _on_gpu(bench.setup.policies[culprit].device):
            why = f"{self._plan.players[culprit].label} runs on a GPU, and its last digits differ between runs"
            return Outcome(REPLAY, UNCHECKED, why)
        return Outcome(REPLAY, FOUND, findings.unrepeated(self._job, departure))

    def _alone(self, trial: Trial) -> Outcome:
        if isinstance(self._job.task, TensorTask):
            return Outcome(ALONE, UNCHECKED, "a TensorTask steps all its rows, from one seed")
        if len(trial.numbers) == 1:
            return Outcome(ALONE, HELD, "one episode in a batch")
        for watched in _halves(trial.numbers):
            if departure := self._bench.alone(trial, watched).departure:
                why = "the episodes of a batch share the global random generators"
                return self._blamed(ALONE, trial, departure, why, findings.entangled)
        return Outcome(ALONE, HELD)

    def _rows(self, trial: Trial) -> Outcome:
        label, misled = self._plan.checkpoints[trial.spec.role].label, False
        if self._plan.batch == 1:
            return Outcome(ROWS, HELD, "one row in a batch")
        for watched in _halves(trial.numbers):
            try:
                other = self._bench.misled(trial, watched)
            except PolicyEvalError as error:
                return Outcome(ROWS, UNCHECKED, f"changing the other rows for {label} raised {_cause(error)}")
            if other.departure:
                why = f"how much {label} draws from the global random generators depends on what it sees"
                return self._blamed(ROWS, trial, other.departure, why, findings.mixed)
            misled |= other.misled
        return Outcome(ROWS, HELD) if misled else Outcome(ROWS, UNCHECKED, "every row has the same observation")

    def _blamed(
        self, check: str, trial: Trial, departure: Divergence, shifted: str, finding: Callable[[Job, Divergence], str]
    ) -> Outcome:
        """A departure is this check's finding only if nothing else explains it."""
        if (again := self._bench.again(trial).departure) and (outcome := self._unrepeated(again)).status == FOUND:
            return outcome
        if departure.shifted:
            return Outcome(check, UNCHECKED, shifted)
        # The task was given nothing new, or may differ by itself. A player's departure comes from equal observations.
        if departure.culprit not in self._plan.players and (check == ROWS or _on_gpu(self._bench.simulation.device)):
            outcome = self._unrepeated(departure)
            return outcome if outcome.status == FOUND else outcome._replace(check=check)
        return Outcome(check, FOUND, finding(self._job, departure))

    def _starts(self, trials: Sequence[Trial]) -> Outcome:
        plan = self._plan
        if plan.episodes == 1:
            return Outcome(STARTS, UNCHECKED, "there is one episode")
        specs = self._first(max(_STARTED, 2 * plan.batch))
        known = {trial.spec.number: trial.starts for trial in reversed(trials)}
        starts = [each for spec in specs for each in (known.get(spec.number) or self._bench.starts(spec)).values()]
        seen = f"{len(set(starts)):,} distinct of {len(starts):,}"
        if not _are_copies(starts, plan.batch):
            return Outcome(STARTS, HELD, seen)
        # A seed may choose what no start shows, such as a mass or a gust. Under equal actions, that shows later.
        try:
            courses = [course for spec in specs for course in self._courses(spec)]
        except PolicyEvalError as error:
            if not _is_users(error):
                raise
            courses = [*starts]
        if not _are_copies(courses, plan.batch):
            return Outcome(STARTS, HELD, f"{seen}, but {len(set(courses)):,} go their own way under equal actions")
        return Outcome(STARTS, FOUND, findings.copies(self._job, starts))

    def _courses(self, spec: BatchSpec) -> Iterator[Hashable]:
        stand_ins = dict.fromkeys((POLICY, ADVERSARY), _SharedRandom)
        trial = self._bench.run(spec, spec.numbers, stand_ins, judged=False)
        for number, row in trial.rows.items():
            seen = (call.seen[number % self._plan.batch] for call in trial.calls.values())
            yield hash((row.digest, *filter(None, seen)))

    def _noop(self) -> Outcome:
        if not (self._job.rules or self._bench.setup.task.has_margins):
            return Outcome(NOOP, UNCHECKED, "there is no success rule")
        if ADVERSARY in self._served:
            return Outcome(NOOP, UNCHECKED, "the adversary is a server")
        try:
            trials = [self._bench.run(each, each.numbers, {POLICY: _Idle}) for each in self._first(_IDLED)]
        except PolicyEvalError as error:
            return Outcome(NOOP, UNCHECKED, f"running noop raised {_cause(error)}")
        rows = [row for trial in trials for row in trial.rows.values()]
        judged, solved = [row for row in rows if not row.problem], sum(bool(row.success) for row in rows)
        if not judged:
            return Outcome(NOOP, UNCHECKED, f"in every episode of noop, {rows[0].problem}")
        if 2 * solved >= len(judged):
            return Outcome(NOOP, FOUND, findings.too_easy(self._job, solved, len(rows)))
        return Outcome(NOOP, HELD, f"it succeeded in {solved:,} of {counted(len(rows), 'episode')}")

    def _first(self, episodes: int) -> list[BatchSpec]:
        return [each for each in self._plan.batches(range(min(episodes, self._plan.episodes))) if each.role == POLICY]


class _SharedRandom(Random):
    """The same random actions in every episode."""

    def reset(self, seeds: Sequence[int]) -> None:
        super().reset([0] * len(seeds))


class _Idle(Noop):
    """Made at its reset, so that a task with no zero action fails as any policy would."""

    def __init__(self, space: ActionSpace) -> None:
        self._space = space

    def reset(self, seeds: Sequence[int]) -> None:
        super().__init__(self._space)
        super().reset(seeds)


def _halves(numbers: Sequence[int]) -> list[Sequence[int]]:
    """One goes without the first row and without its neighbours, and the other without the last rows."""
    return [half for half in (numbers[1::2], numbers[: (len(numbers) + 1) // 2]) if half]


def _are_copies(episodes: Sequence[Hashable], width: int) -> bool:
    later = episodes[width:]
    repeats_each_batch = len(later) >= _FEWEST_REPEATS and later == episodes[: len(later)]
    return repeats_each_batch or 2 * len(set(episodes)) <= len(episodes)


def _on_gpu(device: str | None) -> bool:
    return device is not None and device.partition(":")[0] != "cpu"


def _is_users(error: PolicyEvalError) -> bool:
    """Not the end of the run, nor another plugin's time-out."""
    return isinstance(error.__cause__, Exception)


def _cause(error: PolicyEvalError) -> str:
    """For what broke only under actions or observations that the evaluation itself does not give."""
    if not _is_users(error):
        raise error
    return f"{type(error.__cause__).__name__} ({str(error.__cause__).partition(chr(10))[0].rstrip('.')})"
