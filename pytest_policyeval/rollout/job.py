"""An evaluation's plan, with the live objects that it names."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.formats.checkpoint_file import LoadSettings
from pytest_policyeval.policies.loading.open import Load
from pytest_policyeval.policies.references.resolve import Source
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.diagnostics import BatchDiagnostics
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import EvaluationPlan
from pytest_policyeval.schema.setup import Setup
from pytest_policyeval.schema.spot_checks import SpotCheck
from pytest_policyeval.tasks.protocol import Simulation, Task

from .rules import Rule


@dataclass(frozen=True)
class Job:
    """Everything that a `Runner` needs to simulate one evaluation."""

    plan: EvaluationPlan
    task: Task
    # By role, and the adversary if there is one.
    sources: Mapping[str, Source]
    rules: Sequence[Rule]
    settings: LoadSettings
    threads: int
    load: Load | None = None
    cache: "Callable[[Job], ResultStore] | None" = None
    # The user's own object, where `task` is a renamed copy of it.
    original_task: Task | None = None
    # What the rules are made of, by name, where their functions are only wrappers.
    rule_values: Mapping[str, Any] | None = None
    # The checkpoints among which a selection or a bisection chooses.
    candidates: Sequence[Source] = ()
    # Whether anything reads the fingerprints of the task and the rules, which take a while to make.
    fingerprinted: bool = True


Finished = tuple[list[EpisodeResult], BatchDiagnostics]
# Runs some of a stored batch's episodes again. It gives None if their results differ.
ReplayCheck = Callable[[Sequence[EpisodeResult], BatchDiagnostics], SpotCheck | None]


class ResultStore(Protocol):
    """Keeps finished batches, and watches what the task and the policies read."""

    def building(self) -> AbstractContextManager[None]:
        """Wrap the building of the task."""

    def loading(self, role: str) -> AbstractContextManager[None]:
        """Wrap the loading of one player."""

    def open(self, simulation: Simulation, drivers: Mapping[str, Driver], setup: Setup) -> Setup:
        """Work out the keys, and return the setup with a notice for each side that cannot be stored."""

    def run(
        self, spec: BatchSpec, simulate: Callable[[], Finished], replay: ReplayCheck | None, *, reuse: bool
    ) -> Finished:
        """Return a stored batch, or simulate and store it."""


class NoStore:
    """The store of a run without a cache. It keeps nothing."""

    def building(self) -> AbstractContextManager[None]:
        return nullcontext()

    def loading(self, role: str) -> AbstractContextManager[None]:
        return nullcontext()

    def open(self, simulation: Simulation, drivers: Mapping[str, Driver], setup: Setup) -> Setup:
        return setup

    def run(
        self, spec: BatchSpec, simulate: Callable[[], Finished], replay: ReplayCheck | None, *, reuse: bool
    ) -> Finished:
        return simulate()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
