"""These structs declare the part of report.json that is read back, for msgspec to validate.

Other keys are ignored. A key with a default may be missing, as it is from earlier releases' files.
"""

import sys
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

# The bounds also refuse NaN.
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class StatedCheck(Struct, frozen=True):
    """A check held in `count` of the `n` episodes in which it was made."""

    count: int
    n: int


class StatedMean(Struct, frozen=True):
    """A metric has this mean over the `n` episodes that it applies to."""

    mean: Finite
    n: int
    better: str | None = None


class StatedCost(Struct, frozen=True):
    """A cost is a total over the episodes that did not come from the cache."""

    dollars: Amount | None = None
    wall_s: Amount | None = None
    cached_episodes: Amount | None = None


class StatedServer(Struct, frozen=True):
    """A server is known by what it said about itself."""

    metadata_sha256: str


class StatedCheckpoint(Struct, frozen=True):
    """A checkpoint is the policy that one role ran."""

    reference: str
    weights: str
    format: str
    # The SHA-256 of each companion file, by its name.
    files: dict[str, str]
    sha256: str | None = None
    chunk: int | None = None
    load: str | None = None
    observe: str | None = None
    act: str | None = None
    transforms_sha256: str | None = None
    server: StatedServer | None = None


class StatedFailures(Struct, frozen=True):
    """A group of failures lists the episodes that failed in one way."""

    episodes: list[int]


class StatedResult(Struct, frozen=True):
    """A result holds the counts of one role in one evaluation."""

    checkpoint: StatedCheckpoint
    episodes: int
    failure_groups: list[StatedFailures]
    problems: int
    distinct_episodes: int
    checks: dict[str, StatedCheck]
    metrics: dict[str, StatedMean]
    succeeded: int | None = None
    cost: StatedCost | None = None


class StatedAdversary(Struct, frozen=True):
    """An adversary is the policy that disturbed the episodes."""

    reference: str
    sha256: str | None = None
    transforms_sha256: str | None = None


class StatedSettings(Struct, frozen=True):
    """The settings say what was tested."""

    seed: int
    actions: str
    seed_offset: int | None = None
    adversary: StatedAdversary | None = None
    # These are only compared between evaluations, so their types do not matter.
    source: Any = None
    dt: Any = None
    max_steps: Any = None
    model_sha256: Any = None
    rules: Any = None
    clip: Any = None
    allow_infinite: Any = None
    fingerprints: Any = None


class StatedNotice(Struct, frozen=True):
    """A notice is read back only by its kind."""

    kind: str


class StatedEvaluation(Struct, frozen=True):
    """An evaluation holds the policy's result, and the baseline's if there was one."""

    name: str
    task: str
    tested: StatedSettings
    stopped_early: bool
    result: StatedResult
    notices: list[StatedNotice]
    baseline: StatedResult | None = None
    split: str | None = None
    labels: dict[str, str] | None = None
    conditions: dict[str, dict[str, object]] | None = None


class StatedGit(Struct, frozen=True):
    """The commit was checked out for the run, and is dirty if tracked files differed from it."""

    commit: str | None = None
    dirty: bool | None = None


class StatedReport(Struct, frozen=True):
    """A report is the whole file."""

    run_id: str
    evaluations: list[StatedEvaluation]
    time: Annotated[datetime, Meta(tz=True)] | None = None
    git: StatedGit = StatedGit()
    tags: dict[str, str] = {}
    versions: dict[str, Any] = {}


class StatedVersion(Struct, frozen=True):
    """The version is read first, because it decides how the rest is read."""

    schema_version: int
