"""One evaluation of a stored run, as the baseline of another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_policyeval.base.errors import PolicyEvalError, some_choices
from pytest_policyeval.reports.tested_json import tested_json
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, EvaluationPlan
from pytest_policyeval.schema.setup import Notice, PolicySetup, Setup

from .differences import Tested, differences_between
from .read import UNKNOWN_MODEL, StoredEvaluation, StoredRun

_MOST_DIFFERENCES_SHOWN = 6
_CURE = "Compare with the checkpoint itself, or run that again to store a new baseline."


class StoredBaseline:
    """Gives the stored run of each of a policy's episodes, but only where the two are paired."""

    def __init__(self, run: StoredRun, plan: EvaluationPlan) -> None:
        self._run = run
        self._plan = plan
        self._label = plan.checkpoints[BASELINE].label
        self.evaluation = self._find()
        rows = self.evaluation.rows
        if self.evaluation.record.stopped_early:
            raise PolicyEvalError(
                f"{self._label} stopped {plan.name} early, at a moment that its outcomes chose, so it is no fair "
                "baseline. Store a run without --policy-early-stop."
            )
        if len(rows) < plan.episodes:
            raise PolicyEvalError(
                f"{self._label} has {len(rows):,} episodes of {plan.name}, and this run needs {plan.episodes:,}. "
                f"Run at most {len(rows):,}, or store a longer baseline."
            )
        # Where a sweep repeats one of the evaluation's own episodes, that one stands.
        swept = [row for sweep in self.evaluation.swept for row in sweep]
        self._rows = {_episode_key(row): row for row in (*swept, *rows)}

    def _find(self) -> StoredEvaluation:
        plan, stored = self._plan, self._run.evaluations
        named = [each for each in stored if each.record.name == plan.name]
        if named:
            return named[0]
        # A name has its module in front only in a run where another module has a task of that name.
        alike = [each for each in stored if (each.record.task, each.record.split) == (plan.task, plan.split)]
        if len(alike) == 1:
            return alike[0]
        raise PolicyEvalError(
            f"{self._label} has no evaluation {plan.name}, so that would go uncompared. It has "
            f"{some_choices([each.record.name for each in stored])}. Run {plan.name} without that baseline, or store "
            "one that has it."
        )

    def checked(self, setup: Setup, versions: Mapping[str, str]) -> PolicySetup:
        """Raise unless the stored run tested what this one does. Return what the reports say of the baseline."""
        plan, record = self._plan, self.evaluation.record
        stored = Tested(record.tested, record.conditions, self._run.report.versions)
        now = Tested(tested_json(plan, setup, plan.episodes), plan.described_conditions(), versions)
        try:
            found, unchecked = differences_between(stored, now)
        except (KeyError, TypeError, AttributeError) as error:
            raise PolicyEvalError(f"{self._label} is damaged in what {plan.name} tested ({error!r}). {_CURE}") from None
        if found:
            listed = "; ".join(found[:_MOST_DIFFERENCES_SHOWN])
            raise PolicyEvalError(f"{self._label} is not paired with this run of {plan.name}: {listed}. {_CURE}")
        if record.as_baseline is None:
            unchecked.append("the models of the episodes")
        notices = []
        if unchecked:
            text = (
                f"Not everything could be checked against {self._label}: {'; '.join(unchecked)}. If any of that has "
                "changed, the comparison is wrong."
            )
            notices.append(Notice("unchecked baseline", text))
        checkpoint = {**record.result.checkpoint, "run_id": self._run.report.run_id}
        return PolicySetup("stored run", notices=tuple(notices), stored=checkpoint)

    def runs_of(self, rows: Sequence[EpisodeResult]) -> list[EpisodeResult]:
        """Return the stored run of each of the policy's episodes. Raises for one that it lacks, or began otherwise."""
        return [self._run_of(row) for row in rows]

    def _run_of(self, row: EpisodeResult) -> EpisodeResult:
        name = self._plan.name
        stored = self._rows.get(_episode_key(row))
        if stored is None:
            values = ", ".join(f"{condition} = {value}" for condition, value in row.conditions.items())
            raise PolicyEvalError(
                f"{self._label} has no episode {row.number} of {name} with {values}, which a sweep or a gate needs. "
                "Store a baseline that ran the same sweeps, or compare with the checkpoint itself."
            )
        if UNKNOWN_MODEL in (stored.model, row.model):
            stored = replace(stored, model=row.model)
        if (stored.seed, stored.start, stored.model) != (row.seed, row.start, row.model):
            what = "from another state" if stored.start != row.start else "in another model"
            raise PolicyEvalError(
                f"{self._label} is not paired with this run of {name}: episode {row.number} starts {what}. The task "
                f"has changed, draws from an unseeded generator, or rounds otherwise on this machine. {_CURE}"
            )
        return stored


def _episode_key(row: EpisodeResult) -> tuple[object, ...]:
    """Return what tells an episode from the others, where a sweep runs each number with several values."""
    return row.number, *sorted(row.conditions.items())
