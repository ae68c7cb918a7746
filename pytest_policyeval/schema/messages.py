"""What workers and the ledger say to each other. Those that ask are answered."""

from collections.abc import Mapping
from typing import NamedTuple

from .diagnostics import BatchDiagnostics
from .plan import RunPlan, Shard
from .recordings import RecordingJob, RecordingResult
from .setup import Setup


class Agree(NamedTuple):
    """Propose a value. The answer is the first one that any worker proposed for this key."""

    key: str
    proposal: str


class Declare(NamedTuple):
    plan: RunPlan


class Describe(NamedTuple):
    evaluation: str
    setup: Setup


class Need(NamedTuple):
    """Ask for rows. With no shards, offer to run any of the evaluation's that nobody has claimed."""

    evaluation: str
    shards: tuple[Shard, ...]


class Unclaimed(NamedTuple):
    """Ask whether an evaluation has work left, without taking any."""

    evaluation: str


class Reading(NamedTuple):
    """A test that reads an evaluation which may stop early has begun, or is over. With no test, all are over."""

    evaluation: str
    test: str | None
    running: bool


class Keep(NamedTuple):
    """A gate needed this many of the evaluation's first episodes."""

    evaluation: str
    episodes: int


class Kept(NamedTuple):
    """Ask how many of an evaluation's first episodes are known by now to be in the report."""

    evaluation: str


class Progress(NamedTuple):
    shard: Shard
    fraction: float


class Deliver(NamedTuple):
    shard: Shard
    rows: bytes
    survey: BatchDiagnostics | None = None


class Complete(NamedTuple):
    """Ask whether an evaluation has all its rows, once no shard of it is running."""

    evaluation: str


class NeedRecordingJob(NamedTuple):
    """Ask for one of a complete evaluation's chores, or without `take`, whether any is left."""

    evaluation: str
    take: bool


class Fail(NamedTuple):
    """The run can no longer give a valid result. The ledger answers with this from then on."""

    reason: str


class Run(NamedTuple):
    shard: Shard


class Rows(NamedTuple):
    shards: Mapping[Shard, bytes]


Message = (
    Agree
    | Declare
    | Describe
    | Need
    | Unclaimed
    | Progress
    | Deliver
    | Complete
    | NeedRecordingJob
    | RecordingResult
    | Fail
    | Reading
    | Keep
    | Kept
)
Answer = Run | Rows | Fail | RecordingJob | bool | int | str
