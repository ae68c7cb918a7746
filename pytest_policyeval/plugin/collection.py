"""Which items there are: one for each episode of a rule, one for each task of a gate, and the gates of flags."""

import math
import re
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pytest

from ..records.errors import PolicyEvalError
from ..records.messages import Agree, Fail
from ..records.plan import BASELINE, POLICY, RunPlan
from .controller import NO_POLICY
from .fixtures import refuse_overrides
from .link import Link
from .marker import RULE_MARKER, Owner, Scope, owner_of, read_scope
from .options import Settings, replayed_ids
from .planning import Planned, Target, evaluation_names, plan_evaluation, reference, suite_names, targets_of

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


class AddedItem(pytest.Function):
    """An item that stands in no file. `action` is given the `evaluation` fixture."""

    target: Target

    @classmethod
    def of(cls, target: Target, name: str, action: Callable[[Any], object]) -> "AddedItem":
        @pytest.mark.usefixtures("evaluation")
        def run(instance: object = None) -> None:
            action(item.funcargs["evaluation"])

        node = target.scope.node
        function = types.MethodType(run, node.obj()) if isinstance(node, pytest.Class) else run
        item = cls.from_parent(node, name=name, callobj=function)
        item.target = target
        return item

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.path, 0, self.name


class Collection:
    def __init__(self, config: pytest.Config, settings: Settings, link: Link) -> None:
        self._settings = settings
        self._link = link
        self._replayed = replayed_ids(config)
        self._scopes: dict[Owner, Scope] = {}
        # The marked modules and classes that had items before any was deselected.
        self._collected: dict[Scope, None] = {}
        self.planned: dict[Target, Planned] = {}
        self.reported: list[Planned] = []
        self.suites: dict[Scope, str] = {}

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

    def target_of(self, item: pytest.Item) -> Target | None:
        """The evaluation that a rule's or gate's item belongs to."""
        if isinstance(item, AddedItem):
            return item.target
        if view := view_of(item):
            return view.target
        if not (isinstance(item, pytest.Function) and "evaluation" in item.fixturenames):
            return None
        if not (scope := self._scope_of(item)):
            return None
        parameter = item.callspec.params.get("evaluation") if hasattr(item, "callspec") else None
        return parameter if isinstance(parameter, Target) else targets_of(scope)[0]

    def suite_of(self, item: pytest.Item) -> Scope | None:
        """The marker whose evaluations a gate's item pools."""
        wants = isinstance(item, pytest.Function) and "suite" in item.fixturenames and not view_of(item)
        return self._scope_of(item) if wants else None

    def _scope_of(self, item: pytest.Item) -> Scope | None:
        owner = owner_of(item)
        return None if owner is None else self._scopes.get(owner)

    def plan(self, items: list[pytest.Item]) -> tuple[RunPlan, list[AddedItem]]:
        """Plan what the selected items and the flags need, and add the flags' gates to `items`."""
        settings = self._settings
        wanted: dict[Target, bool] = {}
        gated_suites: set[Scope] = set()
        for item in items:
            one, suite, view = self.target_of(item), self.suite_of(item), view_of(item)
            targets = targets_of(suite) if suite else [one] if one else []
            if not all(reference(target, POLICY, settings) or "compare" in settings.flags for target in targets):
                item.add_marker(pytest.mark.skip(reason=NO_POLICY))
                continue
            for target in targets:
                wanted[target] = wanted.get(target, False) or not (view and view.replay)
            gated_suites |= {suite} if suite else set()
        gates: list[AddedItem] = []
        for target, name in evaluation_names(self._collected).items():
            # A flag gates every evaluation that was collected. An ini setting gates those that run anyway.
            own = _gates(target, settings, with_ini=wanted.get(target, False))
            if target not in wanted and not own:
                continue
            whole = bool(own) or wanted[target]
            planned = plan_evaluation(target, name, (POLICY, BASELINE) if whole else (POLICY,), settings, self._agree)
            _check_gates(planned, own)
            self.planned[target] = planned
            self.reported += [planned] if whole else []
            gates += own
            last = max((i for i, item in enumerate(items) if target.scope.node in item.listchain()), default=len(items))
            items[last + 1 : last + 1] = own
        members = {}
        for scope, name in suite_names(self._collected).items():
            own_names = tuple(each.plan.name for each in self.reported if each.target.scope is scope)
            # A suite with some of its evaluations deselected would be a different number under the same name.
            if len(own_names) == len(targets_of(scope)) and (len(own_names) > 1 or scope in gated_suites):
                self.suites[scope], members[name] = name, own_names
        plans = tuple(planned.plan for planned in self.reported)
        return RunPlan(
            plans, frozenset((self.planned[gate.target].plan.name, gate.name) for gate in gates), members
        ), gates

    def _agree(self, key: str, proposal: str) -> str:
        answer = self._link.call(Agree(key, proposal))
        if isinstance(answer, Fail):
            raise PolicyEvalError(answer.reason)
        return str(answer)


def view_of(item: pytest.Item) -> RuleView | None:
    view = getattr(getattr(item, "callspec", None), "params", {}).get("episode")
    return view if isinstance(view, RuleView) else None


def _id(view: RuleView) -> str:
    first, last = view.episodes[0], view.episodes[-1]
    whole_range = len(view.episodes) > 1 or (first >= _ITEM_FOR_EACH_UP_TO and not view.replay)
    return view.target.id_prefix + (f"episodes-{first}-{last}" if whole_range else f"episode-{first}")


def _gates(target: Target, settings: Settings, with_ini: bool) -> list[AddedItem]:
    values = settings.ini | settings.flags if with_ini else settings.flags
    actions: dict[str, Callable[[Any], object]] = {}
    if "require_success" in values:
        actions["require-success"] = lambda evaluation: evaluation.require_success(values["require_success"])
    if "fail_if_worse" in values:
        actions["fail-if-worse"] = lambda evaluation: evaluation.require_not_worse()
    suffix = f"-{prefix[:-1]}" if (prefix := target.id_prefix) else ""
    return [AddedItem.of(target, name + suffix, action) for name, action in actions.items()]


def _check_gates(planned: Planned, gates: list[AddedItem]) -> None:
    """Refuse now what would otherwise be found out after the episodes."""
    plan = planned.plan
    if any(gate.name.startswith("fail-if-worse") for gate in gates) and BASELINE not in plan.checkpoints:
        raise PolicyEvalError(f"--fail-if-worse needs a baseline for {plan.name}. Give one with --compare=old.pt.")
    if gates and not plan.rules:
        raise PolicyEvalError(
            f"{plan.name} has no success rule to gate on. Add a test marked @pytest.mark.success_rule."
        )
