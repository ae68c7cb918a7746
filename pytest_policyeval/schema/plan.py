"""This module describes what a run is going to do, before anything is simulated."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_EPISODES

from .batch import BatchSeeds, BatchSpec, PolicyRef, Seeded, TaskRef
from .conditions.base import Condition, Value
from .conditions.sweep import NOMINAL, SweepPlan
from .setup import Bank
from .significance import EARLY_SHARE, LEVEL

POLICY = "policy"
BASELINE = "baseline"
ADVERSARY = "adversary"
# What the name of the gate of --policy-verify starts with. It judges the evaluation, and not the policy.
VERIFY_GATE = "policy-verify"
SHARED, INDEPENDENT = "shared", "independent"
# Keeps the seeds of the default run within a signed 32-bit integer, which some simulators need.
_OFFSETS = 2**31 - MAX_EPISODES


def seed_offset(seeds: str, task: str, split: str | None) -> int:
    """Return where an evaluation's own seeds start.

    The adversary has no part in it, so that every adversary meets the same starts.
    """
    if seeds == SHARED:
        return 0
    digest = hashlib.sha256(evaluation_name(task, split).encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:8]) % _OFFSETS


def evaluation_name(task: str, split: str | None, adversary: str | None = None) -> str:
    """Return a name such as `walk-rough-vs-pusher`."""
    name = task
    if split is not None:
        name += f"-{split}"
    if adversary is not None:
        name += f"-vs-{adversary}"
    return name


@dataclass(frozen=True)
class CheckpointPlan:
    """This is one checkpoint as it was named, with its options and its hash."""

    reference: str
    weights: str = "raw"
    sha256: str | None = None
    chunk: int | None = None
    # The load function, if the option names one as module:function.
    load: str | None = None
    # The names of the functions between the task and the policy.
    observe: str | None = None
    act: str | None = None
    # The hash of those functions. It covers module-level values such as a log's name, on which workers may differ.
    transforms_sha256: str | None = field(default=None, compare=False)

    @property
    def content_digest(self) -> str | None:
        """A short hash of the checkpoint with its options, or None if it has no hash."""
        if self.sha256 is None:
            return None
        options = (self.sha256, self.weights, self.chunk, self.load, self.transforms_sha256)
        return hashlib.sha256(ascii(options).encode()).hexdigest()[:16]

    @property
    def label(self) -> str:
        """The reference as it is typed on the command line."""
        parts = [self.reference]
        if self.weights != "raw":
            parts.append(f"weights={self.weights}")
        if self.load:
            parts.append(f"load={self.load}")
        if self.chunk:
            parts.append(f"chunk={self.chunk}")
        if self.observe:
            parts.append(f"observe={self.observe}")
        if self.act:
            parts.append(f"act={self.act}")
        return ",".join(parts)


@dataclass(frozen=True)
class ReplayCommands:
    """This builds the commands that run an evaluation, or one of its episodes, again."""

    # Rule name -> its node id, up to the episode's number. With no rule, only the whole evaluation can run again.
    node_ids: Mapping[str, str]
    flags: tuple[str, ...]
    # The marked module or class, and the flags that only a whole run takes: its baseline and its gates.
    owner: str = ""
    run_flags: tuple[str, ...] = ()
    # The results folder, and the file that a case is best pinned to.
    results: str = ""
    cases_file: str = ""

    def whole(self, *changed: str) -> tuple[str, ...]:
        """Return the command for the whole evaluation, with some flags changed."""
        return ("pytest", self.owner, *_overridden([*self.flags, *self.run_flags], changed))

    def command(self, number: int, rule: str | None = None) -> tuple[str, ...]:
        """Return the command for one episode, under this rule or else the first."""
        node_id = self.node_ids[rule or next(iter(self.node_ids))]
        return ("pytest", f"{node_id}{number}]", *self.flags)

    def of_item(self, name: str) -> tuple[str, ...]:
        """Return the command for one item of the marked module or class."""
        return ("pytest", f"{self.owner}::{name}", *self.flags)

    def changed(self, number: int, rule: str | None, flags: Sequence[str]) -> tuple[str, ...]:
        """Return the command for one episode, with some flags in place of the run's."""
        program, node_id, *own = self.command(number, rule)
        return (program, node_id, *_overridden(own, flags))


def _overridden(flags: Sequence[str], changed: Sequence[str]) -> list[str]:
    """Return the flags without those of the same name as a changed one, and then the changed ones."""
    changed_names = {flag.partition("=")[0] for flag in changed}
    kept = [flag for flag in flags if flag.partition("=")[0] not in changed_names]
    return [*kept, *changed]


@dataclass(frozen=True)
class EvaluationPlan:
    """An evaluation is one task in one split, with the checkpoints that run it."""

    name: str
    task: str
    episodes: int
    batch: int
    seed: int
    rules: tuple[str, ...]
    checkpoints: Mapping[str, CheckpointPlan]
    actions: str = "deterministic"
    split: str | None = None
    engine: str = "cpu"
    # "on", "off" or "auto". The task's setup says which mode ran.
    warp_deterministic: str = "auto"
    # It plays against both sides.
    adversary: CheckpointPlan | None = None
    # The name shared by the evaluations that differ only in their adversary, if there are several.
    adversary_set: str | None = None
    # The level at which `worse` is tested for this evaluation, and for a pooled suite that it is in.
    level: float = LEVEL
    suite_level: float = LEVEL
    early_stop: bool = False
    # SHARED if it runs the same seeds as the other evaluations of its suite, or else INDEPENDENT.
    seeding: str = SHARED
    # Whether actions are clipped to the task's bounds. None: as under each policy's own trainer.
    clip: bool | None = None
    # Whether an infinite observation is a reading, and not a simulation problem.
    allow_infinite: bool = False
    spot_check: bool = True
    # Whether the metrics for hardware are measured.
    hardware: bool = False
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    # The conditions that have one value in every episode, as --policy-set asks.
    fixed: Mapping[str, Value] = field(default_factory=dict)
    # Those that --policy-sweep asks for. Gates add others as they run.
    sweeps: tuple[SweepPlan, ...] = ()
    # The task's stored starts. It is None too for a task that a fixture gives, whose setup has them.
    bank: Bank | None = None
    # Holds paths as one worker sees them, so workers may differ on it.
    replay: ReplayCommands | None = field(default=None, compare=False)
    # The report.json whose policy is the baseline, if that is stored. Only the coordinator reads it.
    stored_baseline: str | None = field(default=None, compare=False)
    # Each ini setting that names a condition which no collected evaluation has, as (setting, name).
    unused_settings: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    # The marker's EvalTools, as the controller can load them.
    tools: tuple[bytes, ...] = field(default=(), compare=False)

    @property
    def players(self) -> Mapping[str, CheckpointPlan]:
        """The checkpoints by role, and the adversary if there is one."""
        if self.adversary is None:
            return self.checkpoints
        return {**self.checkpoints, ADVERSARY: self.adversary}

    def is_stored(self, role: str) -> bool:
        """Say whether a side's episodes come from a stored run, and are never simulated."""
        return role == BASELINE and self.stored_baseline is not None

    @property
    def seed_offset(self) -> int:
        return seed_offset(self.seeding, self.task, self.split)

    @property
    def varied(self) -> dict[str, Condition]:
        """The conditions that the run does not fix."""
        return {name: condition for name, condition in self.conditions.items() if name not in self.fixed}

    def described_conditions(self) -> dict[str, dict[str, Any]]:
        """Return each condition as plain data, with the value at which it is fixed or None."""
        return {name: each.described() | {"fixed": self.fixed.get(name)} for name, each in self.conditions.items()}

    def batches(self, episodes: range | None = None, role: str | None = None) -> list[BatchSpec]:
        """Return the planned batches that hold these episodes, or all, of one side or of both.

        The sides alternate, so that a broken baseline shows early.
        """
        if episodes is None:
            episodes = range(self.episodes)
        roles = [each for each in self.checkpoints if role in (None, each)]
        numbers = range(episodes[0] // self.batch, episodes[-1] // self.batch + 1)
        return [self.batch_spec(each, number) for number in numbers for each in roles]

    @property
    def batch_count(self) -> int:
        """How many batches are planned, of all sides."""
        return math.ceil(self.episodes / self.batch) * len(self.checkpoints)

    def batch_spec(self, role: str, number: int) -> BatchSpec:
        """Return one planned batch. Beyond the plan's last, it counts no episode."""
        planned = Seeded(self.seed, self.episodes, self.seed_offset)
        return self.batch_of(role, number, planned.batch(number, self.batch), self.fixed)

    def fixed_at(self, sweep: SweepPlan, value: Value) -> dict[str, Value]:
        """Return the conditions that all episodes have at one value of a sweep."""
        fixed: dict[str, Value] = {}
        if sweep.others == NOMINAL:
            fixed = {name: condition.nominal for name, condition in self.conditions.items()}
        return {**fixed, **self.fixed, sweep.name: value}

    def batches_at(self, sweep: SweepPlan, value: Value, role: str) -> list[BatchSpec]:
        """Return the batches in which one side runs one value of a sweep."""
        fixed = self.fixed_at(sweep, value)
        batches = Seeded(self.seed, sweep.episodes, self.seed_offset).batches(self.batch)
        return [self.batch_of(role, number, seeds, fixed) for number, seeds in enumerate(batches)]

    def swept_batches(self, sweep: SweepPlan) -> list[BatchSpec]:
        """Return all the batches of a sweep."""
        sides = product(sweep.values, self.checkpoints)
        return [batch for value, role in sides for batch in self.batches_at(sweep, value, role)]

    def as_played_by(self, batch: BatchSpec, role: str) -> BatchSpec:
        """Return one side's run of a batch's episodes."""
        return replace(batch, policy=_player_refs(self.players)[role], role=role)

    def contains(self, batch: BatchSpec) -> bool:
        """Say whether a batch is one of the planned ones."""
        return batch == self.batch_spec(batch.role, batch.number)

    def batch_of(self, role: str, number: int, seeds: BatchSeeds, fixed: Mapping[str, Value]) -> BatchSpec:
        """Return a batch of any seeds, which give it its width."""
        players = _player_refs(self.players)
        return BatchSpec(
            task=TaskRef(self.name, self.task, self.split, self.engine, self.rules, self.hardware),
            policy=players[role],
            adversary=players.get(ADVERSARY),
            seeds=seeds.seeds,
            counted=seeds.counted,
            number=number,
            actions=self.actions,
            clip=self.clip,
            allow_infinite=self.allow_infinite,
            role=role,
            conditions=tuple(self.conditions.items()),
            fixed=tuple(sorted(fixed.items())),
        )


def _player_refs(players: Mapping[str, CheckpointPlan]) -> dict[str, PolicyRef]:
    """Return a reference for each role. Equal checkpoints are told apart by `occurrence`."""
    refs: dict[str, PolicyRef] = {}
    for role, checkpoint in players.items():
        ref = PolicyRef(
            sha256=checkpoint.sha256,
            weights=checkpoint.weights,
            chunk=checkpoint.chunk,
            load=checkpoint.load,
            observe=checkpoint.observe,
            act=checkpoint.act,
            occurrence=0,
        )
        while ref in refs.values():
            ref = ref._replace(occurrence=ref.occurrence + 1)
        refs[role] = ref
    return refs


def refuse_overlapping_seeds(pooled: Sequence[EvaluationPlan]) -> None:
    """Refuse independent seeds whose ranges overlap, as they do if two names hash to nearby offsets."""
    refuse_shared_bank(pooled, [plan.bank for plan in pooled])
    own = sorted((plan for plan in pooled if plan.seeding == INDEPENDENT), key=lambda plan: plan.seed_offset)
    for first, second in pairwise(own):
        if first.seed_offset + first.episodes > second.seed_offset:
            raise PolicyEvalError(
                f"{first.name} and {second.name} should have seeds of their own, but with {first.episodes:,} episodes "
                "their names give them some in common. Rename one of the tasks, or run fewer episodes."
            )


def refuse_shared_bank(pooled: Sequence[EvaluationPlan], banks: Sequence[Bank | None]) -> None:
    """Refuse independent seeds for evaluations that have the same stored starts, which no seed changes."""
    first_with: dict[Bank, str] = {}
    for plan, bank in zip(pooled, banks, strict=True):
        if bank is None or plan.seeding != INDEPENDENT:
            continue
        if bank in first_with:
            raise PolicyEvalError(
                f"{first_with[bank]} and {plan.name} have one bank of stored starts, so their episodes are not "
                'independent, whatever their seeds. Remove seeds="independent", or give each its own starts.'
            )
        first_with[bank] = plan.name


def worse_level(pooled: Sequence[EvaluationPlan]) -> float:
    """Return the level at which one evaluation, or a suite of several, is tested for `worse`."""
    if len(pooled) == 1:
        return pooled[0].level
    return pooled[0].suite_level


def horizon_share(pooled: Sequence[EvaluationPlan]) -> float:
    """Return the share of its level that a fixed test of a rate has left, after any chances to stop early."""
    if len(pooled) > 1 and pooled[0].early_stop:
        return 1 - EARLY_SHARE
    return 1.0


@dataclass(frozen=True)
class RunPlan:
    """This is all that a run is going to do. Every worker must declare the same."""

    # The evaluations that this run completes and reports. Replays are not among them.
    evaluations: tuple[EvaluationPlan, ...] = ()
    # (evaluation, gate) for the gates that flags and ini settings ask for.
    required_gates: frozenset[tuple[str, str]] = frozenset()
    # For the evaluations that may stop early: the node ids of the tests that read each.
    readers: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # Suite name -> the names of all its evaluations.
    suites: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
