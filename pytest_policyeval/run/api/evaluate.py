"""`evaluate`: the engine of a pytest run, as a function."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_policyeval.base.validation import (
    MAX_BATCH,
    MAX_EPISODES,
    MAX_SEED,
    action_mode,
    engine_name,
    on_off_or_auto,
    on_or_off,
    seeding,
    switch,
    whole_number,
)
from pytest_policyeval.policies.loading.open import Load
from pytest_policyeval.run.execution.torch_distributed import Ranks
from pytest_policyeval.run.planning import EpisodeOptions, JobOptions, refuse_early_leaderboard
from pytest_policyeval.schema.conditions.declared import conditions_by_task
from pytest_policyeval.schema.origin import checked_tags
from pytest_policyeval.schema.plan import SHARED
from pytest_policyeval.tasks.defaults import default_batch, default_episodes, gpu_batch

from . import arguments
from .arguments import Request, RuleFunction
from .local_run import LocalRun

_Path = str | os.PathLike[str]


class _Default(int):
    """A default that can be told from the same number given by the user, so that a task may have its own."""


_EPISODES = _Default(100)
_BATCH = _Default(64)


def evaluate(
    policy: object,
    task: object,
    *,
    rules: Iterable[RuleFunction] | RuleFunction = (),
    episodes: int = _EPISODES,
    batch: int = _BATCH,
    seed: int = 0,
    split: str | None = None,
    compare: object = None,
    adversary: object = None,
    out: _Path | None = None,
    record: int | Sequence[int] = 10,
    cache: _Path | None = None,
    load: Load | None = None,
    device: str | None = None,
    engine: str = "cpu",
    actions: str = "deterministic",
    trust: bool = False,
    threads: int | None = None,
    distributed: bool = True,
    seeds: str = SHARED,
    hardware: bool = False,
    clip: bool | None = None,
    allow_infinite: bool = False,
    spot_check: bool | str = True,
    splits: Sequence[str] | None = None,
    gates: Iterable[Callable[[Any], object]] = (),
    require_success: float | None = None,
    fail_if_worse: bool = False,
    tolerance: float | None = None,
    early_stop: bool = False,
    verify: bool = False,
    timeout: float | None = None,
    traces: bool = False,
    prices: _Path | None = None,
    leaderboard: _Path | None = None,
    tools: Sequence[object] = (),
    conditions: Mapping[str, Any] | None = None,
    set: Mapping[str, float | str] | None = None,
    sweep: Sequence[str] | str = (),
    search: int | None = None,
    cases: _Path | None = None,
    select: object = None,
    bisect: object = None,
    budget: int | None = None,
    tag: Mapping[str, str | float] | None = None,
    warp_deterministic: bool | str = "auto",
    video: int | str = "all",
) -> Any:
    """Run a policy through seeded episodes, and judge each one.

    Training is not disturbed: a module's mode and buffers, and the global random generators, are left as they were.
    What a report would open with, such as a changed task, is issued as a warning.

    Args:
        policy: A reference such as a path, a `Checkpoint` or a live policy. For several tasks, also a dict by name.
        task: A task or a Gymnasium id, or a dict of name to these.
        rules: Functions of an episode, which say what success is.
        episodes: How many episodes each evaluation has. With stored starts, the default is their number.
        batch: How many episodes are simulated together. For a `GymTask` with `reuse`, the default is 4. On the warp
            engine with a GPU, it fits the episodes and the memory.
        seed: Chooses another set of episodes.
        split: One of the task's `splits`.
        compare: The baseline, which runs the same episodes. It is given as `policy` is, or as the report.json of a
            stored run.
        adversary: One policy that plays against both sides.
        out: A folder for the reports and recordings. Without it, nothing is written.
        record: How many episodes to record in `out`, or a list of their numbers.
        cache: A folder in which finished batches are kept and reused.
        load: Makes a policy from a `CheckpointFile`, for files that hold only weights.
        device: The policy's torch device. Without it, a module stays on its own.
        engine: "cpu" or "warp": what runs a `MujocoTask`'s physics.
        actions: "deterministic" or "sampled".
        trust: Whether a checkpoint's pickled code may run.
        threads: Physics threads. The default is this rank's share of the cores.
        distributed: Whether the ranks of `torch.distributed` share the batches. All of them must then call this.
        seeds: "shared", or "independent" to give each evaluation seeds of its own.
        hardware: Whether to add the metrics for hardware, such as `max_torque_ratio`. The task needs a `robot`.
        clip: Whether actions are clipped to the task's bounds. The default follows the policy's trainer.
        allow_infinite: Whether an infinite observation is a reading, and not a simulation problem.
        spot_check: Whether a little of each evaluation is replayed, to find state that leaks.
        splits: Several of the task's `splits`, in place of `split`.
        gates: Functions of the result that raise if it is not good enough. Only these can stop a run early.
        require_success: Gates each evaluation on this success rate, from 0 to 1.
        fail_if_worse: Gates each evaluation, and their suite, on not being clearly worse than the baseline.
        tolerance: Gates each evaluation on being shown to lose at most this rate, such as 0.05 for 5 points.
        early_stop: Whether to simulate only until every gate is decided.
        verify: Whether to check the evaluation itself first, as a gate.
        timeout: Seconds for one batch, or for loading.
        traces: Whether each episode's `physics.jsonl` and `result.json` are written to `out`.
        prices: A JSON table of what tokens cost.
        leaderboard: A JSON file to append the run's score to. It needs `out`.
        tools: `EvalTool`s to run on the finished results. They need `out`.
        conditions: What differs from episode to episode, as a dict of name to a condition from `vary`. For several
            tasks, also a dict of such dicts by task name.
        set: The conditions that have one value in every episode, by name.
        sweep: Sweeps to add to the reports, each as "NAME" or "NAME=LOW:HIGH:COUNT".
        search: Gates each evaluation that has conditions on a search with this budget finding no failure.
        cases: A file of pinned cases, each of which is a gate.
        select: A run folder or a pattern, whose best checkpoint takes the place of `policy`, which must be None.
        bisect: Likewise, for the first checkpoint that got worse, which fails a gate. `tolerance` is then its fall.
        budget: The most episodes that `select` or `bisect` may simulate.
        tag: Text or numbers by key, which the report stores with the time and the git commit.
        warp_deterministic: Whether the warp engine sums in a fixed order. "auto" leaves it off where that is costly.
        video: How many of the recordings get camera frames, or "all".

    Returns:
        An `Evaluation`, or for a dict of tasks or for `splits`, a `Suite`.

    Raises:
        GateFailed: A gate was missed. The other gates have run, and the reports are written.
        PolicyEvalError: There is no valid result.
    """
    ranks = Ranks(distributed)
    with ranks.ending_together():
        tasks = arguments.tasks(task)
        if episodes is _EPISODES:
            episodes = default_episodes(tasks) or int(_EPISODES)
        has_default_batch = batch is _BATCH
        if has_default_batch:
            batch = default_batch(tasks) or int(_BATCH)
        episode_options = EpisodeOptions(
            episodes=whole_number(episodes, "episodes", 1, MAX_EPISODES),
            batch=whole_number(batch, "batch", 1, MAX_BATCH),
            seed=whole_number(seed, "seed", 0, MAX_SEED),
            actions=action_mode(actions, "actions"),
            engine=engine_name(engine, "engine"),
            early_stop=switch(early_stop, "early_stop"),
            spot_check=on_or_off(spot_check, "spot_check"),
            seeds=seeding(seeds, "seeds"),
            hardware=switch(hardware, "hardware"),
            clip=arguments.optional(switch, clip, "clip"),
            allow_infinite=switch(allow_infinite, "allow_infinite"),
            warp_deterministic=on_off_or_auto(warp_deterministic, "warp_deterministic"),
        )
        if has_default_batch and engine == "warp":
            choose = partial(gpu_batch, tasks, episodes, device, episode_options.warp_deterministic)
            episode_options = replace(episode_options, batch=ranks.gather("sizing", choose)[0] or batch)
        job_options = JobOptions(
            device=device,
            trust=arguments.trusted(trust),
            timeout=arguments.timeout(timeout),
            threads=arguments.threads(threads, ranks.on_this_machine),
            verify=switch(verify, "verify"),
            load=load,
            # Only rank 0 needs to be given a folder.
            reported=out is not None or ranks.size > 1,
        )
        refuse_early_leaderboard(early_stop, leaderboard is not None)
        if ranks.rank == 0:
            arguments.refuse_without_out(out, traces=traces, leaderboard=leaderboard, tools=tools)
        by_task = conditions_by_task(conditions, tasks)
        choosing = arguments.choosing(policy, select, bisect, budget, tolerance)
        if bisect is not None:
            tolerance = None
        request = Request(
            tasks=tasks,
            splits=arguments.splits(split, splits),
            is_suite=isinstance(task, Mapping) or splits is not None,
            players=arguments.players(policy, compare, adversary),
            rules=arguments.named_rules(rules),
            episode_options=episode_options,
            job_options=job_options,
            asked=arguments.asked_gates(
                require_success, fail_if_worse, tolerance, verify, arguments.search(search, by_task)
            ),
            gates=arguments.named_gates(gates),
            out=arguments.path(out),
            record=arguments.recorded(record),
            videos=arguments.videos(video),
            traces=switch(traces, "traces"),
            cache=arguments.path(cache),
            prices=arguments.path(prices),
            leaderboard=arguments.path(leaderboard),
            tools=tools or (),
            conditions=by_task,
            fixed=arguments.fixed(set, by_task),
            sweeps=arguments.sweeps(sweep, by_task),
            cases=arguments.cases_file(cases),
            choosing=choosing,
            tags=checked_tags({} if tag is None else tag, "tag"),
        )
        outcome = LocalRun(request, ranks).run()
    for text in outcome.notices:
        warnings.warn(text, stacklevel=2)
    if outcome.failure is not None:
        raise outcome.failure
    return outcome.result
