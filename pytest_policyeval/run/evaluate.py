"""`evaluate`: the engine of a pytest run, as a function."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path

from pytest_policyeval.arrays.seeding import seeded_globals
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import (
    MAX_BATCH,
    MAX_EPISODES,
    MAX_RECORDED,
    MAX_SEED,
    MAX_THREADS,
    action_mode,
    engine_name,
    on_or_off,
    seeding,
    switch,
    whole_number,
)
from pytest_policyeval.cache.keys import Caching
from pytest_policyeval.cache.shard_cache import ShardCache
from pytest_policyeval.gates.evaluation import Evaluation
from pytest_policyeval.gates.pool import EpisodePool, EpisodeSource
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.loading.open import Load
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.reports.folder import ResultsFolder
from pytest_policyeval.results.result import Result
from pytest_policyeval.results.summary import EvaluationSummary, RunSummary
from pytest_policyeval.rollout.episode import Episode
from pytest_policyeval.rollout.job import Job, available_cores
from pytest_policyeval.rollout.rules import Rule
from pytest_policyeval.rollout.runner import Runner
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY, SHARED, EvaluationPlan, Shard, evaluation_name
from pytest_policyeval.schema.setup import Setup
from pytest_policyeval.tasks.open import as_task

from .torch_distributed import Ranks

RuleFunction = Callable[[Episode], object]
# One rank's share.
_Part = tuple[EvaluationPlan, Setup, dict[Shard, tuple[list[EpisodeResult], BatchDiagnostics]]]


def evaluate(
    policy: object,
    task: object,
    *,
    rules: Iterable[RuleFunction] | RuleFunction = (),
    episodes: int = 100,
    batch: int = 64,
    seed: int = 0,
    split: str | None = None,
    compare: object = None,
    adversary: object = None,
    out: str | os.PathLike[str] | None = None,
    record: int | Sequence[int] = 10,
    cache: str | os.PathLike[str] | None = None,
    load: Load | None = None,
    device: str | None = None,
    engine: str = "cpu",
    actions: str = "deterministic",
    trust: bool = False,
    threads: int | None = None,
    distributed: bool = True,
    seeds: str = SHARED,
    clip: bool | None = None,
    allow_infinite: bool = False,
    spot_check: bool | str = True,
) -> Evaluation:
    """Run a policy through seeded episodes, and judge each with `rules`: functions of an episode.

    Training is not disturbed: a module's mode and buffers, and the global random generators, are left as they were.
    Under `torch.distributed` the ranks share the batches and all get the whole result, so all of them must call this;
    to call it on one rank, pass `distributed=False`. With `out`, the reports and up to `record`
    recordings are written to that folder; `record` may also list the episodes to record.
    With `cache`, finished batches are kept in that folder and reused.
    What a report would open with, such as a changed task, is issued as a warning.
    """
    ranks = Ranks(distributed)
    task, record = as_task(task), _recorded(record)
    named_rules = _named([rules] if callable(rules) else list(rules))
    folder = None if out is None or ranks.rank else ResultsFolder(Path(out).absolute())

    def prepare() -> Job:
        if folder is not None:
            stack.callback(folder.release)
            folder.prepare()
        sources = {role: locate(value, Path.cwd(), task.name) for role, value in sides.items()}
        plan = EvaluationPlan(
            name=evaluation_name(task.name, split),
            task=task.name,
            episodes=whole_number(episodes, "episodes", 1, MAX_EPISODES),
            batch=whole_number(batch, "batch", 1, MAX_BATCH),
            seed=whole_number(seed, "seed", 0, MAX_SEED),
            rules=tuple(rule.name for rule in named_rules),
            checkpoints={role: source.plan for role, source in sources.items() if role != ADVERSARY},
            actions=action_mode(actions, "actions"),
            split=split,
            engine=engine_name(engine, "engine"),
            adversary=sources[ADVERSARY].plan if ADVERSARY in sources else None,
            seeding=seeding(seeds, "seeds"),
            clip=None if clip is None else switch(clip, "clip"),
            allow_infinite=switch(allow_infinite, "allow_infinite"),
            spot_check=on_or_off(spot_check, "spot_check"),
        )
        count = max(1, available_cores() // ranks.on_this_machine) if threads is None else threads
        settings = LoadSettings(device=device, trust=trust, sampled=actions == "sampled")
        caching = None if cache is None else partial(ShardCache, caching=Caching(Path(cache).expanduser().absolute()))
        count = whole_number(count, "threads", 1, MAX_THREADS)
        return Job(plan, task, sources, named_rules, settings, count, load, cache=caching)

    def simulate() -> _Part:
        job = prepare()
        # One side after the other, so that no rank gets only the slower one.
        shards = sorted(job.plan.shards())[ranks.rank :: ranks.size]
        runners.append(stack.enter_context(closing(Runner(job))))
        return job.plan, runners[0].setup, {shard: runners[0].run(shard, lambda fraction: None) for shard in shards}

    runners: list[Runner] = []
    with seeded_globals(0), ExitStack() as stack:
        others = {BASELINE: compare, ADVERSARY: adversary}
        given = {POLICY: policy} | {role: value for role, value in others.items() if value is not None}
        sides = {role: stack.enter_context(ranks.replica(value)) for role, value in given.items()}
        summary = _merged(ranks.gather(simulate))
        if folder is not None:
            summary = _write(summary, runners[0], folder, record)
    for notice in summary.notices:
        warnings.warn(notice.text, stacklevel=2)
    return Evaluation(EpisodePool(summary.name, [summary.plan], _Finished(summary.results)), verdicts=[])


class _Finished(EpisodeSource):
    def __init__(self, results: Mapping[str, Result]) -> None:
        self._results = results

    def result(self, plan: EvaluationPlan, role: str) -> Result:
        return self._results[role]

    def batch(self, plan: EvaluationPlan, number: int) -> Mapping[str, Sequence[EpisodeResult]]:
        return {role: each.rows[number * plan.batch :][: plan.batch] for role, each in self._results.items()}

    def keep(self, plan: EvaluationPlan, episodes: int) -> None:
        """All of them are kept."""

    def confirm(self, plan: EvaluationPlan) -> None:
        """They stand for the task as it was in the call."""


def _merged(parts: list[_Part]) -> EvaluationSummary:
    plan, setup, _ = parts[0]
    if any((other_plan, other_setup) != (plan, setup) for other_plan, other_setup, _ in parts):
        raise PolicyEvalError(
            "the ranks disagree on the weights, the task or the arguments. Give every rank the same, seed included, "
            "or let each evaluate its own with distributed=False."
        )
    done = {shard: found for _, _, own in parts for shard, found in own.items()}
    sides = {role: [done[shard] for shard in plan.shards() if shard.role == role] for role in plan.checkpoints}
    results = {role: Result([row for rows, _ in side for row in rows], plan.rules) for role, side in sides.items()}
    return EvaluationSummary(
        plan, setup, results, gates=(), surveys={role: [survey for _, survey in side] for role, side in sides.items()}
    )


def _write(
    summary: EvaluationSummary, runner: Runner, folder: ResultsFolder, record: int | Sequence[int]
) -> EvaluationSummary:
    from pytest_policyeval.recording.recorder import do_recording_job
    from pytest_policyeval.reports.write import write_reports

    from .recording_queue import RecordingQueue

    with closing(RecordingQueue(record)) as desk:
        while not isinstance(chore := desk.chore(summary.plan, lambda role: summary.results[role].rows, True), bool):
            for finding in do_recording_job(runner, chore, lambda fraction: None, nullcontext):
                desk.accept(finding)
        completed = desk.completed(summary)
        write_reports(RunSummary([completed], passed=True), folder, desk.files, Path.cwd())
    return completed


def _recorded(record: object) -> int | Sequence[int]:
    if not isinstance(record, list | tuple | range):
        return whole_number(record, "record", 0, MAX_RECORDED)
    whole_number(len(record), "the number of episodes in record", 0, MAX_RECORDED)
    return [whole_number(number, "an episode in record", 0, MAX_EPISODES) for number in dict.fromkeys(record)]


def _named(functions: list[RuleFunction]) -> list[Rule]:
    seen: Counter[str] = Counter()
    rules = []
    for function in functions:
        if not callable(function):
            raise PolicyEvalError(f"a rule is a function of an episode, not {function!r}.")
        name = getattr(getattr(function, "func", function), "__name__", "rule").replace("<lambda>", "rule")
        seen[name] += 1
        rules.append(Rule(name if seen[name] == 1 else f"{name} {seen[name]}", function))
    return rules
