"""Which items there are: one for each episode of a rule, one for each task of a gate, and the gates of flags."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.controller.session import NO_POLICY
from pytest_policyeval.plugin.options import Settings, narrowed_files, replayed_ids
from pytest_policyeval.plugin.worker.channel import Link
from pytest_policyeval.schema.messages import Agree, Fail
from pytest_policyeval.schema.plan import BASELINE, POLICY, RunPlan, refuse_overlapping_seeds

from .fixture_scopes import refuse_overrides
from .flag_gates import AddedItem, AskedGates, evaluation_gates, suite_gate, verify_gate
from .last_failed import failed_last_time
from .marker import RULE_MARKER, MarkedNode, Owner, id_text, owner_of, read_scope
from .targets import (
    Group,
    Planned,
    Target,
    evaluation_names,
    groups_of,
    plan_evaluation,
    reference,
    run_levels,
    suite_names,
    targets_of,
)

# An item costs about 2 ms under xdist. Above this many episodes, each item shows a range of them.
_ITEM_FOR_EACH_UP_TO = 1_000
_RANGES = 100


@dataclass(frozen=True)
class RuleView:
    """What a rule's item stands for."""

    target: Target
    rule: str
    episodes: range
    # It was asked for by node id, and so runs as an ordinary test.
    replay: bool


class Collection:
    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._config = config
        self._settings = settings
        self._link = link
        self._replayed = replayed_ids(config)
        self._scopes: dict[Owner, MarkedNode] = {}
        # The marked modules and classes that had items before any was deselected.
        self._collected: dict[MarkedNode, None] = {}
        # Every marked module and class, with or without tests.
        self.owners: list[Owner] = []
        # The markers with no test of their own, which only a flag or a setting can gate.
        self._without_tests: list[MarkedNode] = []
        self.planned: dict[Target, Planned] = {}
        self.reported: list[Planned] = []
        self.suites: dict[Group, str] = {}
        # With early stopping: the names of the evaluations that each gate's item reads.
        self.gated_by: dict[pytest.Item, list[str]] = {}

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        definition = metafunc.definition
        owner = owner_of(definition)
        if owner is None:
            raise PolicyEvalError(
                f"{definition.nodeid} is a success rule with no task. "
                "Add pytestmark = pytest.mark.policyeval(task=...) to its module."
            )
        if owner not in self._scopes:
            self._scopes[owner] = read_scope(owner, self._settings)
        scope = self._scopes[owner]
        targets = targets_of(scope)
        if definition.get_closest_marker(RULE_MARKER):
            views = [view for target in targets for view in self._views(target, definition)]
            metafunc.parametrize("episode", views, ids=[_id(view) for view in views], indirect=True)
        elif "evaluation" in metafunc.fixturenames and targets[0].id_prefix:
            metafunc.parametrize("evaluation", targets, ids=[each.id_prefix[:-1] for each in targets], indirect=True)
        elif "suite" in metafunc.fixturenames and len(groups := groups_of(scope)) > 1:
            metafunc.parametrize("suite", groups, ids=[f"vs-{id_text(str(g.opponent))}" for g in groups], indirect=True)

    def _views(self, target: Target, definition: pytest.Function) -> list[RuleView]:
        scope, chain = target.scope, definition.listchain()
        rule = ".".join(node.name for node in chain[chain.index(scope.node) + 1 :])
        if rule not in (known.name for known in scope.rules):
            raise PolicyEvalError(
                f"{definition.nodeid} cannot be a success rule. Write it as a plain function or method."
            )
        episodes, batch = (self._settings.get(key, scope.keywords.get(key)) for key in ("episodes", "batch"))
        address = "::".join(node.name for node in chain if isinstance(node, pytest.Class | pytest.Function))
        pattern = re.escape(f"{address}[{target.id_prefix}") + r"episode-(\d+)\]"
        matches = (re.fullmatch(pattern, rest) for file, rest in self._replayed if file == definition.path.resolve())
        replays = {int(match[1]) for match in matches if match}
        if beyond := [number for number in replays if number >= episodes]:
            raise PolicyEvalError(
                f"there is no episode {beyond[0]} among {episodes:,}. Add --episodes={beyond[0] + 1}."
            )
        if episodes <= _ITEM_FOR_EACH_UP_TO:
            return [RuleView(target, rule, range(n, n + 1), n in replays) for n in range(episodes)]
        size = max(2, batch * math.ceil(episodes / batch / _RANGES))
        views = [RuleView(target, rule, range(n, min(n + size, episodes)), False) for n in range(0, episodes, size)]
        return views + [RuleView(target, rule, range(n, n + 1), True) for n in sorted(replays) if n < episodes]

    def note(self, items: Iterable[pytest.Item]) -> None:
        """Look at the items before any is deselected."""
        for item in items:
            if isinstance(item, pytest.Function) and (scope := self._scope_of(item)):
                self._collected[scope] = None
                refuse_overrides(item, scope)
                if view_of(item) and (others := [name for name in item.callspec.params if name != "episode"]):
                    raise PolicyEvalError(
                        f"the rule {item.originalname} is parametrized by {others[0]}, but every episode has one "
                        "verdict. For several tasks, give the marker a dict of them."
                    )

    def note_markers_without_tests(self) -> None:
        """Call after `note`."""
        if not AskedGates.of(self._settings.flags, self._settings.ini).judge_the_policy:
            return
        narrowed = narrowed_files(self._config)
        for owner in self.owners:
            if owner in self._scopes or (isinstance(owner, pytest.Module) and owner.path.resolve() in narrowed):
                continue
            if isinstance(owner, pytest.Class) and owner.obj.__subclasses__():
                # Its marker is there to be inherited.
                continue
            scope = self._scopes[owner] = read_scope(owner, self._settings)
            overridden = any(owner in other.listchain()[:-1] for other in self.owners)
            if not overridden or scope.may_have_margins:
                self._without_tests.append(scope)
                self._collected[scope] = None

    def target_of(self, item: pytest.Item) -> Target | None:
        """The evaluation that a rule's or gate's item belongs to."""
        if isinstance(item, AddedItem):
            return item.subject if isinstance(item.subject, Target) else None
        if view := view_of(item):
            return view.target
        if not (isinstance(item, pytest.Function) and "evaluation" in item.fixturenames):
            return None
        if not (scope := self._scope_of(item)):
            return None
        parameter = _parameter(item, "evaluation")
        return parameter if isinstance(parameter, Target) else targets_of(scope)[0]

    def suite_of(self, item: pytest.Item) -> Group | None:
        """The evaluations that a gate's item pools."""
        if isinstance(item, AddedItem):
            return item.subject if isinstance(item.subject, Group) else None
        if not (isinstance(item, pytest.Function) and "suite" in item.fixturenames) or view_of(item):
            return None
        if target := self.target_of(item):
            return target.group
        scope, parameter = self._scope_of(item), _parameter(item, "suite")
        return parameter if isinstance(parameter, Group) else groups_of(scope)[0] if scope else None

    def read_by(self, item: pytest.Item) -> list[Target]:
        """The evaluations that an item shows or gates."""
        one, suite = self.target_of(item), self.suite_of(item)
        return suite.targets if suite else [one] if one else []

    def _scope_of(self, item: pytest.Item) -> MarkedNode | None:
        owner = owner_of(item)
        return None if owner is None else self._scopes.get(owner)

    def plan(self, items: list[pytest.Item]) -> tuple[RunPlan, list[AddedItem]]:
        """Plan what the selected items and the flags need, and add the flags' gates to `items`."""
        settings = self._settings
        wanted = self._wanted(items)
        levels = run_levels(self._collected, settings)

        def gating(*targets: Target) -> AskedGates:
            """A flag gates every evaluation that was collected. An ini setting gates those that run anyway."""
            return AskedGates.of(settings.flags, settings.ini if all(map(wanted.get, targets)) else {})

        gates: list[AddedItem] = []
        for target, name in evaluation_names(self._collected).items():
            asked, group = gating(target), target.group.targets
            whole = asked.judge_the_policy or asked.verify or wanted.get(target, False)
            if whole or target in wanted:
                roles = (POLICY, BASELINE) if whole else (POLICY,)
                planned = self.planned[target] = plan_evaluation(target, name, roles, levels, settings, self.agree)
                self.reported += [planned] if whole else []
                gates += evaluation_gates(planned, asked, gating(*group).pool(group))
        members, gated = {}, set(map(self.suite_of, items))
        for suite, name in suite_names(self._collected).items():
            own = tuple(each.plan.name for each in self.reported if each.target.group == suite)
            # A suite with some of its evaluations deselected would be a different number under the same name.
            if len(own) == len(suite.targets) and (len(own) > 1 or suite in gated):
                refuse_overlapping_seeds([self.planned[target].plan for target in suite.targets])
                self.suites[suite], members[name] = name, own
                gates += [suite_gate(suite)] if gating(*suite.targets).pool(suite.targets) else []
        for gate in gates:
            last = max((i for i, item in enumerate(items) if gate.parent in item.listchain()), default=len(items))
            items.insert(last + 1, gate)
        readers = self._let_gates_lead(items) if settings.get("early_stop") else {}
        checks = [verify_gate(each.target) for each in self.reported if gating(each.target).verify]
        for check in reversed(checks):
            items.insert(next((i for i, item in enumerate(items) if check.parent in item.listchain()), 0), check)
        gates += checks
        required = frozenset((self.name_of(gate.subject), gate.name) for gate in gates)
        return RunPlan(tuple(planned.plan for planned in self.reported), required, readers, members), gates

    def name_of(self, subject: Target | Group) -> str:
        return self.planned[subject].plan.name if isinstance(subject, Target) else self.suites[subject]

    def _wanted(self, items: Iterable[pytest.Item]) -> dict[Target, bool]:
        """The targets of the selected items, each with whether more than replays are asked of it."""
        wanted: dict[Target, bool] = {}
        for item in items:
            targets, view = self.read_by(item), view_of(item)
            if not all(
                reference(each, POLICY, self._settings) or "compare" in self._settings.flags for each in targets
            ):
                item.add_marker(pytest.mark.skip(reason=NO_POLICY))
                continue
            for target in targets:
                wanted[target] = wanted.get(target, False) or not (view and view.replay)
        for scope in self._collected:
            if self._runs_without_items(scope):
                wanted |= {each: True for each in targets_of(scope) if reference(each, POLICY, self._settings)}
        return wanted

    def _runs_without_items(self, scope: MarkedNode) -> bool:
        if failed_last_time(self._config, scope):
            return True
        selecting = any(self._config.getoption(name, None) for name in ("keyword", "markexpr", "lf"))
        return scope in self._without_tests and not selecting

    def _let_gates_lead(self, items: list[pytest.Item]) -> dict[str, frozenset[str]]:
        """Put each marker's rule items last, since they show what the gates needed. Returns each evaluation's gates."""
        readers: dict[str, set[str]] = {}
        last: dict[MarkedNode, int] = {}
        for place, item in enumerate(items):
            targets = [target for target in self.read_by(item) if target in self.planned]
            last |= {target.scope: place for target in targets}
            if not view_of(item):
                self.gated_by[item] = [self.name_of(target) for target in targets]
                for name in self.gated_by[item]:
                    readers.setdefault(name, set()).add(item.nodeid)
        places = {item: place for place, item in enumerate(items)}
        for item in items:
            if (view := view_of(item)) and view.target.scope in last:
                places[item] = last[view.target.scope]
        items.sort(key=lambda item: (places[item], view_of(item) is not None))
        return {name: frozenset(tests) for name, tests in readers.items()}

    def agree(self, key: str, proposal: str) -> str:
        answer = self._link.call(Agree(key, proposal))
        if isinstance(answer, Fail):
            raise PolicyEvalError(answer.reason)
        return str(answer)


def _parameter(item: pytest.Item, name: str) -> object:
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def view_of(item: pytest.Item) -> RuleView | None:
    view = _parameter(item, "episode")
    return view if isinstance(view, RuleView) else None


def _id(view: RuleView) -> str:
    first, last = view.episodes[0], view.episodes[-1]
    whole_range = len(view.episodes) > 1 or (first >= _ITEM_FOR_EACH_UP_TO and not view.replay)
    return view.target.id_prefix + (f"episodes-{first}-{last}" if whole_range else f"episode-{first}")
