"""What a run is going to do, known before anything is simulated."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_EPISODES

from .significance import EARLY_SHARE, LEVEL

POLICY = "policy"
BASELINE = "baseline"
ADVERSARY = "adversary"
# What the name of the gate of --policy-verify starts with. It judges the evaluation, and not the policy.
VERIFY_GATE = "policy-verify"
SHARED, INDEPENDENT = "shared", "independent"
# Keeps the seeds of the default run within a signed 32-bit integer, which some simulators need.
_OFFSETS = 2**31 - MAX_EPISODES


def episode_seed(run_seed: int, number: int, offset: int = 0) -> int:
    return (run_seed * MAX_EPISODES + offset + number) % 2**32


def seed_offset(seeds: str, task: str, split: str | None) -> int:
    """Return where an evaluation's own seeds start. It leaves out the adversary, so that all meet the same starts."""
    if seeds == SHARED:
        return 0
    digest = hashlib.sha256(evaluation_name(task, split).encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:8]) % _OFFSETS


def evaluation_name(task: str, split: str | None, opponent: str | None = None) -> str:
    return task + ("" if split is None else f"-{split}") + ("" if opponent is None else f"-vs-{opponent}")


class Shard(NamedTuple):
    """One whole batch of one side of one evaluation."""

    evaluation: str
    role: str
    number: int


@dataclass(frozen=True)
class CheckpointPlan:
    reference: str
    weights: str = "raw"
    sha256: str | None = None
    chunk: int | None = None
    # Where the option names it as module:function.
    load: str | None = None

    @property
    def label(self) -> str:
        """The reference as it is typed on the command line."""
        options = {"weights": self.weights != "raw" and self.weights, "load": self.load, "chunk": self.chunk}
        return self.reference + "".join(f",{key}={value}" for key, value in options.items() if value)


@dataclass(frozen=True)
class Replay:
    """What a command needs in order to run one episode again."""

    # Rule name -> its node id, up to the episode's number. With no rule, only the whole evaluation can run again.
    node_ids: Mapping[str, str]
    flags: tuple[str, ...]
    # The marked module or class, and the flags that only a whole run takes: its baseline and its gates.
    owner: str = ""
    run_flags: tuple[str, ...] = ()

    def whole(self, *changed: str) -> tuple[str, ...]:
        """The command for the whole evaluation, with some flags changed."""
        replaced = {flag.partition("=")[0] for flag in changed}
        kept = (flag for flag in (*self.flags, *self.run_flags) if flag.partition("=")[0] not in replaced)
        return ("pytest", self.owner, *kept, *changed)

    def command(self, number: int, rule: str | None = None) -> tuple[str, ...]:
        node_id = self.node_ids[rule] if rule else next(iter(self.node_ids.values()))
        return ("pytest", f"{node_id}{number}]", *self.flags)


@dataclass(frozen=True)
class EvaluationPlan:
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
    # It plays against both sides.
    adversary: CheckpointPlan | None = None
    # What the evaluations that differ only in their adversary share as a name. None where there are no such others.
    contest: str | None = None
    # The level at which `worse` is tested for this evaluation, and for a pooled suite that it is in.
    level: float = LEVEL
    suite_level: float = LEVEL
    early_stop: bool = False
    # Whether it runs the same seeds as the other evaluations of its suite.
    seeding: str = SHARED
    # Whether actions are clipped to the task's bounds. None: as under each policy's own trainer.
    clip: bool | None = None
    # Whether an infinite observation is a reading, and not a simulation problem.
    allow_infinite: bool = False
    spot_check: bool = True
    # Holds paths as one worker sees them, so workers may differ on it.
    replay: Replay | None = field(default=None, compare=False)
    # The marker's EvalTools, as the controller can load them.
    tools: tuple[bytes, ...] = field(default=(), compare=False)

    @property
    def players(self) -> Mapping[str, CheckpointPlan]:
        """By role, and the adversary if there is one."""
        return {**self.checkpoints, **({} if self.adversary is None else {ADVERSARY: self.adversary})}

    def shards(self, episodes: range | None = None) -> list[Shard]:
        """The shards that hold these episodes. The sides alternate, so that a broken baseline shows early."""
        episodes = range(self.episodes) if episodes is None else episodes
        numbers = range(episodes[0] // self.batch, episodes[-1] // self.batch + 1)
        return [Shard(self.name, role, number) for number in numbers for role in self.checkpoints]

    def numbers(self, shard: Shard) -> range:
        """The episodes that a shard counts. The last shard's other rows only keep the width fixed."""
        return range(shard.number * self.batch, min((shard.number + 1) * self.batch, self.episodes))

    @property
    def seed_offset(self) -> int:
        return seed_offset(self.seeding, self.task, self.split)

    def seeds(self, shard: Shard) -> list[int]:
        """A seed for every row of the batch."""
        first, offset = shard.number * self.batch, self.seed_offset
        return [episode_seed(self.seed, first + row, offset) for row in range(self.batch)]


def refuse_overlapping_seeds(pooled: Sequence[EvaluationPlan]) -> None:
    """Refuse independent seeds whose ranges meet, which names that hash closely can cause."""
    own = sorted((plan for plan in pooled if plan.seeding == INDEPENDENT), key=lambda plan: plan.seed_offset)
    for first, second in pairwise(own):
        if first.seed_offset + first.episodes > second.seed_offset:
            raise PolicyEvalError(
                f"{first.name} and {second.name} should have seeds of their own, but with {first.episodes:,} episodes "
                "their names give them some in common. Rename one of the tasks, or run fewer episodes."
            )


def worse_level(pooled: Sequence[EvaluationPlan]) -> float:
    return pooled[0].level if len(pooled) == 1 else pooled[0].suite_level


def horizon_share(pooled: Sequence[EvaluationPlan]) -> float:
    """Return the share of its level that a fixed test of a rate has left, after any chances to stop early."""
    if len(pooled) > 1 and pooled[0].early_stop:
        return 1 - EARLY_SHARE
    return 1.0


@dataclass(frozen=True)
class RunPlan:
    # The evaluations that this run completes and reports. Replays are not among them.
    evaluations: tuple[EvaluationPlan, ...] = ()
    # (evaluation, gate) for the gates that flags and ini settings ask for.
    required_gates: frozenset[tuple[str, str]] = frozenset()
    # For the evaluations that may stop early: the node ids of the tests that read each.
    readers: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # Suite name -> the names of all its evaluations.
    suites: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
