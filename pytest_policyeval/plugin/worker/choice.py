"""`--policy-select` and `--policy-bisect`, which give a run its policy between collection and planning."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pytest_policyeval.base.errors import PolicyEvalError, some_choices
from pytest_policyeval.gates.bisection import require_no_fall
from pytest_policyeval.plugin.collection.flag_gates import AddedItem
from pytest_policyeval.plugin.collection.planning import plan_target
from pytest_policyeval.plugin.collection.targets import Planned, Target, long_name, reference
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.references.checkpoint import typed_options
from pytest_policyeval.policies.references.resolve import AgreeOnValue, Source
from pytest_policyeval.run.choosing import Choosing, Chosen, Reference, choosing_plan
from pytest_policyeval.schema.batch import BatchSpec
from pytest_policyeval.schema.choices import BISECT, BISECT_GATE, AskedChoice, Bisection
from pytest_policyeval.schema.episode_result import EpisodeResult
from pytest_policyeval.schema.plan import BASELINE, POLICY
from pytest_policyeval.schema.significance import LEVEL

from .context import ItemContext

if TYPE_CHECKING:
    from pytest_policyeval.run.execution.worker import Worker


class Choice:
    """One process's part in a choice. Making it lists the checkpoints."""

    def __init__(self, asked: AskedChoice, settings: Settings, agree: AgreeOnValue) -> None:
        self._asked = asked
        self._settings = settings
        self._agree = agree
        base = settings.flag_base if asked.kind in settings.flags else settings.ini_base
        self._choosing = Choosing(asked, base, agree)
        #: The evaluations in which the checkpoints run.
        self.planned: list[Planned] = []
        self.chosen: Chosen | None = None

    @property
    def settings(self) -> Settings:
        """The settings of a run that names the chosen checkpoints. Until there are any, the first stands in."""
        policy = self._choosing.sources[0]
        baseline = None
        used_up = ["select", "bisect"]
        if self._asked.kind == BISECT:
            baseline = policy
            # In a bisection, the tolerance is the size of the fall, and no gate.
            used_up.append("tolerance")
        if self.chosen is not None:
            policy, baseline, _ = self.chosen
        flags = {key: value for key, value in self._settings.flags.items() if key not in used_up}
        ini = {key: value for key, value in self._settings.ini.items() if key not in used_up}
        flags["policy"] = self._typed(policy)
        if baseline is not None:
            flags["compare"] = self._typed(baseline)
        return replace(self._settings, flags=flags, ini=ini)

    def _typed(self, source: Source) -> str:
        """Return a checkpoint as a flag names it."""
        if source.base == self._settings.flag_base or os.path.isabs(source.plan.reference):
            return source.typed
        path = os.path.relpath(source.base / source.plan.reference, self._settings.flag_base)
        return path + typed_options(source.checkpoint)

    def plan(self, targets: Mapping[Target, str]) -> None:
        """Plan the evaluations, which are given with their names."""
        markers = list(dict.fromkeys(long_name(target.marked) for target in targets))
        if len(markers) != 1:
            raise PolicyEvalError(
                f"a checkpoint is chosen on the evaluations of one marker, and the selected tests have "
                f"{some_choices(markers)}. Name one module or class that has a rule or a gate."
            )
        for target, name in targets.items():
            planned = plan_target(target, name, (POLICY,), (LEVEL, LEVEL), self.settings, self._agree)
            given = reference(target, BASELINE, self._settings)
            players = self._choosing.players(planned.plan, given and Reference(*given))
            self.planned.append(replace(planned, plan=choosing_plan(planned.plan), candidates=players))

    def run(self, worker: Worker, first: ItemContext) -> None:
        """Make the choice. `first` is the context of any of the evaluations, whose fixtures all of them share."""
        contexts = {each.plan.name: replace(first, planned=each) for each in self.planned}

        def simulate(batches: Sequence[BatchSpec]) -> Mapping[BatchSpec, Sequence[EpisodeResult]]:
            return worker.rows_by_batch(contexts[batches[0].evaluation], batches)

        plans = [each.plan for each in self.planned]
        self.chosen = self._choosing.run(plans, [each.candidates for each in self.planned], simulate)

    def gates(self) -> list[AddedItem]:
        """Return the item of a bisection's gate."""
        if self.chosen is None or not isinstance(self.chosen.record, Bisection):
            return []
        return [AddedItem.of(self.planned[0].target, BISECT_GATE, partial(require_no_fall, self.chosen.record))]
