"""The checks of `--policy-verify`, on whether an evaluation's numbers mean what they seem to.

- replay: an episode repeats when it is run again.
- alone: an episode does not depend on the others in its batch.
- rows: the policy's action for one row does not depend on the other rows.
- starts: the episodes are not copies of each other.
- noop: doing nothing does not succeed.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import ADVERSARY, POLICY
from pytest_policyeval.schema.setup import UNKNOWN_DEVICE
from pytest_policyeval.tasks.open import kind_of

from . import messages
from .observers import START, TASK, Divergence, Trial
from .trials import Timed, TrialRunner

REPLAY, ALONE, ROWS, STARTS, NOOP = "replay", "alone", "rows", "starts", "noop"
HELD, FOUND, UNCHECKED = "held", "found", "not checked"

# How many of the first episodes these two checks run, rounded up to whole batches.
_EPISODES_FOR_STARTS = 128
_EPISODES_FOR_NOOP = 32
# Fewer starts than this may repeat those of the batch before by chance.
_FEWEST_REPEATS = 6
_NEEDS_REPLAY = "it needs episodes that replay"


class CheckResult(NamedTuple):
    """The result of one check.

    Attributes:
        check: The check's name.
        status: HELD, FOUND or UNCHECKED.
        text: A detail of a check that held, a fault with its fix, or why the check was not made.
    """

    check: str
    status: str
    text: str = ""


def verify(job: Job, heartbeat: Heartbeat, timed: Timed) -> list[CheckResult]:
    """Run all the checks on an evaluation.

    Random actions take the place of a policy server, because calling it could change what it
    answers in the episodes that count.
    """
    servers = [role for role, source in job.sources.items() if source.is_server]
    sources = dict(job.sources)
    for role in servers:
        sources[role] = locate("random", job.sources[role].base, job.plan.task)
    checks = _Checks(replace(job, sources=sources, cache=None), servers)
    try:
        return list(checks.run_all(partial(TrialRunner, heartbeat=heartbeat, timed=timed)))
    except PolicyEvalError as error:
        if not (servers and _comes_from_user_code(error)):
            raise
        raise PolicyEvalError(f"with random actions in place of the server's, {error}") from error.__cause__


def verdict_of(results: Sequence[CheckResult]) -> Verdict:
    """Combine the checks' results into one verdict.

    A check that holds for one side and is not made for the other is named under both.
    """
    results = list(dict.fromkeys(results))
    faults = [result for result in results if result.status == FOUND]
    failed = {fault.check for fault in faults}
    held = {}
    unchecked_by_reason: dict[str, list[str]] = {}
    for check, status, text in results:
        if status == HELD and check not in failed:
            held[check] = f"{check} ({text})" if text else check
        elif status == UNCHECKED:
            unchecked_by_reason.setdefault(text, []).append(check)

    sentences = [f"{fault.check}: {fault.text}" for fault in faults]
    if held:
        sentences.append(f"Held: {', '.join(held.values())}.")
    for reason, checks in unchecked_by_reason.items():
        sentences.append(f"Not checked: {' and '.join(checks)}, as {reason}.")
    message = " ".join(sentences)
    if faults:
        return Verdict(FAILED, message)
    if held:
        return Verdict(PASSED, message, note=message)
    raise PolicyEvalError(f"--policy-verify could check nothing. {message} Leave the flag out.")


class _Checks:
    """The checks of one evaluation. `servers` are the roles whose policy is a server."""

    def __init__(self, job: Job, servers: Sequence[str]) -> None:
        self._job = job
        self._plan = job.plan
        self._servers = servers
        local = [role for role in job.plan.checkpoints if role not in servers]
        custom = [role for role in local if not job.sources[role].is_built_in]
        # noop and random need no checking, and run only if nothing else would drive the task.
        self._roles = custom or local[:1]

    def run_all(self, open_runner: Callable[[Job], TrialRunner]) -> Iterator[CheckResult]:
        # Two batches are recorded in reverse order, and then replayed in order by a new runner.
        # So each runs once with nothing before it, and once after the other.
        with closing(open_runner(self._job)) as runner:
            trials = {role: self._record_two_batches(runner, role) for role in self._roles or [POLICY]}
        self._runner = open_runner(self._job)
        with closing(self._runner):
            repeatable = {}
            for role, recorded in trials.items():
                result = self._check_replay(recorded)
                yield result
                if result.status != FOUND:
                    repeatable[role] = recorded[0]
            yield from self._check_independence(repeatable)
            for role in self._servers:
                why = f"{self._plan.players[role].label} is a server, which is neither seeded nor reset"
                yield CheckResult(REPLAY, UNCHECKED, why)
                yield CheckResult(ROWS, UNCHECKED, why)
            yield self._check_starts(next(iter(trials.values())))
            yield self._check_noop()

    def _record_two_batches(self, runner: TrialRunner, role: str) -> list[Trial]:
        """Run the second batch and then the first, and return their trials in the plan's order."""
        first = self._plan.batch_spec(role, 0)
        second = self._plan.batch_spec(role, 1)
        first_numbers = first.numbers
        second_numbers = second.numbers
        if not second_numbers:
            # A task may have only the planned episodes, so half of the only batch serves as a second.
            second = first
            second_numbers = first_numbers[len(first_numbers) // 2 :]
        second_trial = runner.run(second, second_numbers)
        first_trial = runner.run(first, first_numbers)
        return [first_trial, second_trial]

    def _check_replay(self, trials: Sequence[Trial]) -> CheckResult:
        for trial in trials:
            divergence = self._runner.replay(trial).divergence
            if divergence:
                return self._judge_failed_replay(divergence)
        if not self._roles:
            return CheckResult(REPLAY, HELD, "the task, under random actions")
        return CheckResult(REPLAY, HELD)

    def _judge_failed_replay(self, divergence: Divergence) -> CheckResult:
        """Report a difference between equal runs as a fault, unless a GPU explains it."""
        culprit = divergence.culprit
        if culprit in (START, TASK) and _on_gpu(self._runner.simulation.device):
            why = f"the task runs on a GPU, which need not repeat itself (episode {divergence.episode} did not)"
            return CheckResult(REPLAY, UNCHECKED, why)
        if divergence.only_rounding and _on_gpu(self._runner.setup.policies[culprit].device):
            label = self._plan.players[culprit].label
            why = f"{label} runs on a GPU, and its last digits differ between runs"
            return CheckResult(REPLAY, UNCHECKED, why)
        return CheckResult(REPLAY, FOUND, messages.not_repeatable(self._job, divergence))

    def _check_independence(self, repeatable: Mapping[str, Trial]) -> Iterator[CheckResult]:
        """Run `alone` and `rows`, given a trial of each role whose replay showed no fault."""
        if repeatable:
            yield self._check_alone(next(iter(repeatable.values())))
        else:
            yield CheckResult(ALONE, UNCHECKED, _NEEDS_REPLAY)
        for role in self._roles:
            if role in repeatable:
                yield self._check_rows(repeatable[role])
            else:
                yield CheckResult(ROWS, UNCHECKED, _NEEDS_REPLAY)

    def _check_alone(self, trial: Trial) -> CheckResult:
        if not kind_of(self._job.task).rows_run_alone:
            return CheckResult(ALONE, UNCHECKED, "a TensorTask steps all its rows together")
        if len(trial.numbers) == 1:
            return CheckResult(ALONE, HELD, "one episode in a batch")
        for watched in _subsets(trial.numbers):
            divergence = self._runner.replay_alone(trial, watched).divergence
            if divergence:
                why = "the episodes of a batch share the global random generators"
                excuse = self._other_explanation(ALONE, trial, divergence, why)
                return excuse or CheckResult(ALONE, FOUND, messages.episodes_interact(self._job, divergence))
        return CheckResult(ALONE, HELD)

    def _check_rows(self, trial: Trial) -> CheckResult:
        if self._plan.batch == 1:
            return CheckResult(ROWS, HELD, "one row in a batch")
        label = self._plan.checkpoints[trial.spec.role].label
        observations_changed = False
        for watched in _subsets(trial.numbers):
            try:
                replay = self._runner.replay_with_other_rows_replaced(trial, watched)
            except PolicyEvalError as error:
                why = f"changing the other rows for {label} raised {_describe_cause(error)}"
                return CheckResult(ROWS, UNCHECKED, why)
            if replay.divergence:
                why = f"how much {label} draws from the global random generators depends on what it sees"
                excuse = self._other_explanation(ROWS, trial, replay.divergence, why)
                return excuse or CheckResult(ROWS, FOUND, messages.rows_mixed(self._job, replay.divergence))
            observations_changed |= replay.observations_changed
        if not observations_changed:
            return CheckResult(ROWS, UNCHECKED, "every row has the same observation")
        return CheckResult(ROWS, HELD)

    def _other_explanation(
        self, check: str, trial: Trial, divergence: Divergence, if_generators_differ: str
    ) -> CheckResult | None:
        """Return the result to report if something other than `check`'s fault explains a divergence."""
        plain_divergence = self._runner.replay(trial).divergence
        if plain_divergence:
            result = self._judge_failed_replay(plain_divergence)
            if result.status == FOUND:
                return result
        if divergence.generators_differ:
            return CheckResult(check, UNCHECKED, if_generators_differ)
        if divergence.culprit in self._plan.players:
            # The player saw equal observations, so the task cannot be the cause.
            return None
        # In `rows` the task was given nothing new, and on a GPU it may differ by itself.
        if check == ROWS or _on_gpu(self._runner.simulation.device):
            result = self._judge_failed_replay(divergence)
            if result.status == FOUND:
                return result
            return result._replace(check=check)
        return None

    def _check_starts(self, trials: Sequence[Trial]) -> CheckResult:
        batch_size = self._plan.batch
        if self._plan.episodes == 1:
            return CheckResult(STARTS, UNCHECKED, "there is one episode")
        specs = self._first_batches(max(_EPISODES_FOR_STARTS, 2 * batch_size))
        # If both trials are of the first batch, the whole one overwrites the half.
        recorded = {trial.spec.number: trial.starts for trial in reversed(trials)}
        starts: list[str] = []
        for spec in specs:
            by_episode = recorded.get(spec.number) or self._runner.starts(spec)
            starts.extend(by_episode.values())
        summary = f"{len(set(starts)):,} distinct of {len(starts):,}"
        if not _are_copies(starts, batch_size):
            return CheckResult(STARTS, HELD, summary)

        # A seed may choose what no start shows, such as a mass or a gust. Under equal actions,
        # that shows later in the trajectory.
        trajectories: list[Hashable] = []
        try:
            for spec in specs:
                trajectories.extend(self._hash_trajectories(spec))
        except PolicyEvalError as error:
            if not _comes_from_user_code(error):
                raise
            trajectories = list(starts)
        if _are_copies(trajectories, batch_size):
            return CheckResult(STARTS, FOUND, messages.repeated_starts(self._job, starts))
        distinct = len(set(trajectories))
        return CheckResult(STARTS, HELD, f"{summary}, but {distinct:,} distinct trajectories under equal actions")

    def _hash_trajectories(self, spec: BatchSpec) -> Iterator[Hashable]:
        """Run a batch with the same actions in every episode, and yield a hash of each episode."""
        substitutes = dict.fromkeys((POLICY, ADVERSARY), _SharedRandom)
        trial = self._runner.run(spec, spec.numbers, substitutes, judged=False)
        for number, result in trial.rows.items():
            row = number % self._plan.batch
            hashes = [call.observation_hashes[row] for call in trial.calls.values()]
            while_running = [each for each in hashes if each != 0]
            yield hash((result.digest, *while_running))

    def _check_noop(self) -> CheckResult:
        if not (self._job.rules or self._runner.setup.task.has_margins):
            return CheckResult(NOOP, UNCHECKED, "there is no success rule")
        if ADVERSARY in self._servers:
            return CheckResult(NOOP, UNCHECKED, "the adversary is a server")
        rows: list[EpisodeResult] = []
        try:
            for spec in self._first_batches(_EPISODES_FOR_NOOP):
                trial = self._runner.run(spec, spec.numbers, {POLICY: _LazyNoop})
                rows.extend(trial.rows.values())
        except PolicyEvalError as error:
            return CheckResult(NOOP, UNCHECKED, f"running noop raised {_describe_cause(error)}")
        judged = sum(not row.problem for row in rows)
        solved = sum(bool(row.success) for row in rows)
        if judged == 0:
            return CheckResult(NOOP, UNCHECKED, f"in every episode of noop, {rows[0].problem}")
        if 2 * solved >= judged:
            return CheckResult(NOOP, FOUND, messages.too_easy(self._job, solved, len(rows)))
        return CheckResult(NOOP, HELD, f"it succeeded in {solved:,} of {counted(len(rows), 'episode')}")

    def _first_batches(self, episodes: int) -> list[BatchSpec]:
        """Return the policy's batches that hold the first episodes."""
        numbers = range(min(episodes, self._plan.episodes))
        return [spec for spec in self._plan.batches(numbers) if spec.role == POLICY]


class _SharedRandom(Random):
    """A policy that takes the same random actions in every episode."""

    def reset(self, seeds: Sequence[int]) -> None:
        super().reset([0] * len(seeds))


class _LazyNoop(Noop):
    """A noop that is built at its reset, so a task with no zero action fails inside the rollout."""

    def __init__(self, space: ActionSpace) -> None:
        self._space = space

    def reset(self, seeds: Sequence[int]) -> None:
        super().__init__(self._space)
        super().reset(seeds)


def _subsets(numbers: Sequence[int]) -> list[Sequence[int]]:
    """Return the subsets of a batch to watch.

    The odd rows expose reads of row 0 or a neighbour. The first half exposes reads of the last rows.
    """
    odd_rows = numbers[1::2]
    first_half = numbers[: (len(numbers) + 1) // 2]
    return [subset for subset in (odd_rows, first_half) if subset]


def _are_copies(episodes: Sequence[Hashable], batch_size: int) -> bool:
    """Return whether every batch repeats the first, or at most half of the episodes are distinct."""
    later = episodes[batch_size:]
    repeats_each_batch = len(later) >= _FEWEST_REPEATS and later == episodes[: len(later)]
    return repeats_each_batch or 2 * len(set(episodes)) <= len(episodes)


def _on_gpu(device: str | None) -> bool:
    return device is not None and device.partition(":")[0] not in ("cpu", UNKNOWN_DEVICE)


def _comes_from_user_code(error: PolicyEvalError) -> bool:
    """Return whether the cause is an ordinary exception, not the run's end or a plugin's time-out."""
    return isinstance(error.__cause__, Exception)


def _describe_cause(error: PolicyEvalError) -> str:
    """Describe an error under inputs that the evaluation itself never gives, or raise any other."""
    if not _comes_from_user_code(error):
        raise error
    cause = error.__cause__
    first_line = str(cause).partition("\n")[0].rstrip(".")
    return f"{type(cause).__name__} ({first_line})"
