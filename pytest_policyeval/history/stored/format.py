"""These structs declare what a stored baseline needs of report.json, beyond what every reader of it does."""

from typing import Any

from msgspec import Struct

from pytest_policyeval.history.report_format import StatedGit


class StoredExtras(Struct, frozen=True):
    """This is an evaluation's `as_baseline`."""

    has_stages: bool
    repeatable: bool
    bounds: dict[str, tuple[float | None, float | None]]
    usual_model: str
    # By the episode's digest.
    other_models: dict[str, str]
    # For each episode. It is empty if all are 0.
    clipped_steps: list[int]


class StoredFailures(Struct, frozen=True):
    missed: list[str]
    episodes: list[int]


class StoredResult(Struct, frozen=True):
    checkpoint: dict[str, Any]
    failure_groups: list[StoredFailures]
    clipped: float


class StoredCount(Struct, frozen=True):
    count: int


class StoredPoint(Struct, frozen=True):
    success: StoredCount | None


class StoredCurve(Struct, frozen=True):
    points: list[StoredPoint]


class StoredSweep(Struct, frozen=True):
    name: str
    values: list[int | float | str]
    episodes: int
    others: str
    result: StoredCurve


class StoredRecord(Struct, frozen=True):
    """This is one evaluation. A key with a default is missing from the first release's reports."""

    name: str
    task: str
    split: str | None
    stopped_early: bool
    tested: dict[str, Any]
    result: StoredResult
    labels: dict[str, str] = {}
    conditions: dict[str, dict[str, Any]] = {}
    sweeps: list[StoredSweep] = []
    as_baseline: StoredExtras | None = None


class StoredSuite(Struct, frozen=True):
    name: str
    evaluations: list[str]


class StoredReport(Struct, frozen=True):
    run_id: str
    evaluations: list[StoredRecord]
    suites: list[StoredSuite]
    versions: dict[str, str]
    time: str | None = None
    git: StatedGit = StatedGit()
    tags: dict[str, str] = {}
