"""The messages between workers and the coordinator. Those that ask something get one answer."""

from collections.abc import Mapping
from typing import NamedTuple

from .batch import BatchSpec
from .cases.case import PinnedCase
from .choices import Bisection, Selection
from .conditions.sweep import EnvelopeRate, SweepPlan
from .diagnostics import BatchDiagnostics
from .plan import EvaluationPlan, RunPlan
from .recordings import RecordingJob, RecordingResult
from .searches import SearchResult
from .setup import Setup


class Agree(NamedTuple):
    """Proposes a value. The answer is the first one that any worker proposed for this key."""

    key: str
    proposal: str


class Declare(NamedTuple):
    """States the worker's plan, which must equal every other worker's."""

    plan: RunPlan


class DeclareChoice(NamedTuple):
    """States the evaluations in which a checkpoint is chosen. That comes before the run's plan, and adds no batch."""

    plans: tuple[EvaluationPlan, ...]


class Chose(NamedTuple):
    """Says that the report is to hold how the run's policy was chosen."""

    choice: Selection | Bisection


class Describe(NamedTuple):
    """States how the worker built an evaluation, which must equal how every other worker did."""

    evaluation: str
    setup: Setup


class Swept(NamedTuple):
    """Says that the report is to hold a sweep, and with a rate, to give its envelope at that rate."""

    evaluation: str
    sweep: SweepPlan
    rate: EnvelopeRate | None = None


class Searching(NamedTuple):
    """Says that a search is about to run a round, and how much of its budget is left. With 0, it has ended."""

    evaluation: str
    left: int


class Searched(NamedTuple):
    """Says that the report is to hold a finished search."""

    evaluation: str
    result: SearchResult


class CaseRan(NamedTuple):
    """Says that the report is to hold a pinned case, whose episodes are done and whose start is as it was."""

    evaluation: str
    case: PinnedCase


class NeedStart(NamedTuple):
    """Asks for the starting values of an episode in a batch that is done."""

    batch: BatchSpec
    row: int


class TestsDone(NamedTuple):
    """Says that the worker will run no more tests, so it adds no more batches."""


class OnlyRecording(NamedTuple):
    """Says that the worker's part in the verdict is over. Until `RecordingDone`, its errors cost only recordings."""

    # How many ends of tests it has reported to pytest. A test that was run again has several.
    finished_tests: int


class RecordingDone(NamedTuple):
    """Ends what `OnlyRecording` began."""


class NeedWork(NamedTuple):
    """Asks which of these evaluations has work. The answer waits for some, or is False once no test can add any."""

    evaluations: tuple[str, ...]


class Need(NamedTuple):
    """Asks for the results of batches. With none, it offers to run any unclaimed batch of the evaluation."""

    evaluation: str
    batches: tuple[BatchSpec, ...]


class NeedAgain(NamedTuple):
    """Repeats a `Need` that a `Run` answered. Naming its batches after each one would cost the square of them."""


class Unclaimed(NamedTuple):
    """Asks whether an evaluation has work left, without taking any."""

    evaluation: str


class Reading(NamedTuple):
    """Says that a gate of an evaluation which may stop early has begun or ended. With no gate, all have ended."""

    evaluation: str
    test: str | None
    running: bool


class Keep(NamedTuple):
    """Says that a gate needed this many of the evaluation's first episodes."""

    evaluation: str
    episodes: int


class Kept(NamedTuple):
    """Asks how many of an evaluation's first episodes are known by now to be in the report."""

    evaluation: str


class Progress(NamedTuple):
    """Says what share of a batch is done."""

    batch: BatchSpec
    fraction: float


class Deliver(NamedTuple):
    """Hands in a batch's packed results."""

    batch: BatchSpec
    rows: bytes
    diagnostics: BatchDiagnostics | None = None


class Complete(NamedTuple):
    """Asks whether an evaluation has all its results. The answer waits until none of its batches is running."""

    evaluation: str


class NeedRecordingJob(NamedTuple):
    """Asks for one of a complete evaluation's recording jobs, or without `take`, whether any is left."""

    evaluation: str
    take: bool


class Fail(NamedTuple):
    """Says that the run can no longer give a valid result. It is the answer to everything from then on."""

    reason: str


class Run(NamedTuple):
    """Answers a `Need` with a batch that the worker is to simulate first."""

    batch: BatchSpec


class Rows(NamedTuple):
    """Answers a `Need` with the packed results."""

    batches: Mapping[BatchSpec, bytes]


class Start(NamedTuple):
    """Answers a `NeedStart`."""

    values: Mapping[str, float]


Message = (
    Agree
    | Declare
    | DeclareChoice
    | Chose
    | Describe
    | Swept
    | Searching
    | Searched
    | CaseRan
    | NeedStart
    | TestsDone
    | OnlyRecording
    | RecordingDone
    | NeedWork
    | Need
    | NeedAgain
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
Answer = Run | Rows | Start | Fail | RecordingJob | bool | int | str
