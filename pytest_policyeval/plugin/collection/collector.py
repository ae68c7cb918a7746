"""Which items there are: those of rules, those of gates, and the gates that flags add."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.keys import NO_POLICY
from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.policies.references.resolve import AgreeOnValue
from pytest_policyeval.run.asked_gates import AskedGates
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.plan import BASELINE, POLICY, RunPlan, refuse_overlapping_seeds

from .cases import CaseItem, case_items
from .class_items import missing_class_items
from .condition_names import refuse_unknown_flags, unused_settings
from .fixture_scopes import refuse_overrides
from .flag_gates import AddedItem, evaluation_gates, failed_last_time, suite_gate, verify_gate
from .marker import MarkedNode, id_text, names_cases, owner_of, read_marker
from .node_arguments import narrowed_files, replayed_ids
from .planning import plan_target
from .rules import RULE_MARKER, Owner
from .targets import Group, Planned, Target, evaluation_names, groups_of, reference, run_levels, suite_names, targets_of
from .views import parameter_of, view_of, views_of

# The targets of the selected items, each with whether more than replays are asked of it.
_Wanted = dict[Target, bool]


class Collection:
    """Follows pytest's collection, and then plans the run. `agree` gives the first worker's value for a key."""

    def __init__(self, config: pytest.Config, settings: Settings, agree: AgreeOnValue) -> None:
        self._config = config
        self._settings = settings
        self._agree = agree
        self._replayed = replayed_ids(config)
        self._markers: dict[Owner, MarkedNode] = {}
        # An ordered set of the markers that had items before any was deselected, or that a flag gates without any.
        self._collected: dict[MarkedNode, None] = {}
        self._without_tests: list[MarkedNode] = []
        # Every marked module and class, with or without tests.
        self._owners: list[Owner] = []
        self._owners_with_tests: set[Owner] = set()
        # The fixtures that all of a marker's tests have.
        self.common_fixtures: dict[MarkedNode, set[str]] = {}
        # Those that were collected, before any was deselected.
        self._cases: list[CaseItem] = []
        self.planned: dict[Target, Planned] = {}
        #: Those that run whole and are reported. The others only have an episode replayed.
        self.reported: list[Planned] = []
        self.suites: dict[Group, str] = {}
        #: With early stopping: the names of the evaluations that each gate's item reads.
        self.gated_by: dict[pytest.Item, list[str]] = {}

    # While pytest collects

    def found(self, owner: Owner) -> list[pytest.Item]:
        """Note a marked module or class, and return the items of its pinned cases."""
        self._owners.append(owner)
        if not names_cases(owner):
            return []
        return case_items(self._marker(owner), self._settings, self._agree)

    def _marker(self, owner: Owner) -> MarkedNode:
        if owner not in self._markers:
            self._markers[owner] = read_marker(owner, self._settings)
        return self._markers[owner]

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        """Give a rule an item for each episode, and a gate one for each evaluation or suite."""
        definition = metafunc.definition
        owner = owner_of(definition)
        if owner is None:
            raise PolicyEvalError(
                f"{definition.nodeid} is a success rule with no task. "
                "Add pytestmark = pytest.mark.policyeval(task=...) to its module."
            )
        self._owners_with_tests.add(owner)
        targets = targets_of(self._marker(owner))
        groups = groups_of(self._marker(owner))
        if definition.get_closest_marker(RULE_MARKER):
            views = [view for each in targets for view in views_of(each, definition, self._settings, self._replayed)]
            metafunc.parametrize("episode", views, ids=[view.id for view in views], indirect=True)
        elif "evaluation" in metafunc.fixturenames and targets[0].id_prefix:
            ids = [target.id_prefix.removesuffix("-") for target in targets]
            metafunc.parametrize("evaluation", targets, ids=ids, indirect=True)
        elif "suite" in metafunc.fixturenames and len(groups) > 1:
            ids = [f"vs-{id_text(str(group.adversary))}" for group in groups]
            metafunc.parametrize("suite", groups, ids=ids, indirect=True)

    def note(self, items: Iterable[pytest.Item]) -> None:
        """Look at the items before any is deselected."""
        for item in items:
            if isinstance(item, pytest.Function) and (marked := self._marker_of(item)):
                self._collected[marked] = None
                refuse_overrides(item, marked)
                _refuse_parametrized_rule(item)
                if not isinstance(item, AddedItem):
                    self.common_fixtures.setdefault(marked, set(item.fixturenames)).intersection_update(
                        item.fixturenames
                    )
            if isinstance(item, CaseItem):
                self._cases.append(item)
        asked = AskedGates.of(self._settings.flags, self._settings.ini)
        if asked.judge_the_policy or asked.search:
            self._note_markers_without_tests()

    def _note_markers_without_tests(self) -> None:
        narrowed = narrowed_files(self._config)
        for owner in self._owners:
            is_narrowed = isinstance(owner, pytest.Module) and owner.path.resolve() in narrowed
            if owner in self._owners_with_tests or is_narrowed:
                continue
            if isinstance(owner, pytest.Class) and owner.obj.__subclasses__():
                # Its marker is there to be inherited.
                continue
            marked = self._marker(owner)
            overridden = any(owner in other.listchain()[:-1] for other in self._owners)
            if not overridden or marked.may_have_margins:
                self._without_tests.append(marked)
                self._collected[marked] = None

    # What an item belongs to

    def target_of(self, item: pytest.Item) -> Target | None:
        """Return the evaluation that a rule's or a gate's item belongs to."""
        if isinstance(item, AddedItem):
            return item.target
        if view := view_of(item):
            return view.target
        if not (isinstance(item, pytest.Function) and "evaluation" in item.fixturenames):
            return None
        marked = self._marker_of(item)
        if marked is None:
            return None
        parameter = parameter_of(item, "evaluation")
        if isinstance(parameter, Target):
            return parameter
        return targets_of(marked)[0]

    def suite_of(self, item: pytest.Item) -> Group | None:
        """Return the evaluations that a gate's item pools."""
        if isinstance(item, AddedItem):
            return item.group
        if not (isinstance(item, pytest.Function) and "suite" in item.fixturenames) or view_of(item):
            return None
        if target := self.target_of(item):
            return target.group
        parameter = parameter_of(item, "suite")
        if isinstance(parameter, Group):
            return parameter
        if marked := self._marker_of(item):
            return groups_of(marked)[0]
        return None

    def subject_of(self, item: pytest.Item) -> Target | Group | None:
        """Return the evaluation or suite of an item, if this run has planned it."""
        subject = self.target_of(item) or self.suite_of(item)
        if subject in self.planned or subject in self.suites:
            return subject
        return None

    def planned_for(self, item: pytest.Item) -> list[Planned]:
        return [self.planned[target] for target in self._read_by(item) if target in self.planned]

    def varied_by(self, item: pytest.Item, request: pytest.FixtureRequest) -> list[Planned]:
        """Return the evaluations of an item's marker, unless all their tests get the requested fixture alike."""
        marked = self._marker_of(item)
        if marked is None:
            return []
        is_common = request.fixturename in self.common_fixtures.get(marked, [request.fixturename])
        is_of_inner_class = marked.node in request.node.listchain()[:-1]
        if is_common and not is_of_inner_class and not hasattr(request, "param"):
            return []
        return [planned for target, planned in self.planned.items() if target.marked is marked]

    def name_of(self, subject: Target | Group) -> str:
        if isinstance(subject, Target):
            return self.planned[subject].plan.name
        return self.suites[subject]

    def _read_by(self, item: pytest.Item) -> list[Target]:
        """Return the evaluations that an item shows or gates."""
        if suite := self.suite_of(item):
            return suite.targets
        if target := self.target_of(item):
            return [target]
        return []

    def _marker_of(self, item: pytest.Item) -> MarkedNode | None:
        owner = owner_of(item)
        if owner is None:
            return None
        return self._markers.get(owner)

    # Planning

    def use(self, settings: Settings) -> None:
        """Plan with other policies than the run began with."""
        self._settings = settings

    def all_name_their_policy(self, items: Iterable[pytest.Item]) -> bool:
        """Say whether these items read any evaluation, and only those whose marker has `policy=`."""
        markers = {target.marked for item in items for target in self._read_by(item)} or self._collected
        return bool(markers) and all(marked.keywords.get("policy") is not None for marked in markers)

    def selected_targets(self, items: Iterable[pytest.Item]) -> dict[Target, str]:
        """Return the evaluations of which these items ask more than a replay, with their names."""
        wanted = self._wanted(items)
        return {target: name for target, name in evaluation_names(self._collected).items() if wanted.get(target)}

    def plan(self, items: list[pytest.Item], more_gates: Sequence[AddedItem] = ()) -> tuple[RunPlan, list[AddedItem]]:
        """Plan what the selected items and the flags need. Returns the items that it adds to `items` too."""
        # A pinned case is a gate whatever is selected.
        selected = set(items)
        deselected_cases = [item for item in self._cases if item not in selected]
        for item in deselected_cases:
            _insert_last(item, items)
        wanted = self._wanted(items)
        refuse_unknown_flags(self._settings, self._declared_conditions)
        gates = [*self._plan_evaluations(wanted), *self._plan_suites(items, wanted), *more_gates]
        for gate in gates:
            _insert_last(gate, items)
        for target, rule_item in missing_class_items([each.target for each in self.reported], items, self._read_by):
            _insert_with_rules(rule_item, target.marked, items)
        readers = {}
        if self._settings.get("early_stop"):
            readers = self._put_gates_first(items)
        checks = [verify_gate(each.target) for each in self.reported if self._asked([each.target], wanted).verify]
        for check in reversed(checks):
            items.insert(min(_places_below(check.parent, items), default=0), check)
        gates += checks
        plan = RunPlan(
            evaluations=tuple(planned.plan for planned in self.reported),
            required_gates=frozenset((self.name_of(gate.subject), gate.name) for gate in gates),
            readers=readers,
            suites={name: self._reported_names(group) for group, name in self.suites.items()},
        )
        return plan, [*deselected_cases, *gates]

    @property
    def _declared_conditions(self) -> list[Mapping[str, Condition]]:
        return [conditions for marked in self._collected for conditions in marked.conditions.values()]

    def _asked(self, targets: Iterable[Target], wanted: _Wanted) -> AskedGates:
        """A flag gates every evaluation that was collected. An ini setting gates only those that run anyway."""
        if all(map(wanted.get, targets)):
            return AskedGates.of(self._settings.flags, self._settings.ini)
        return AskedGates.of(self._settings.flags, {})

    def _plan_evaluations(self, wanted: _Wanted) -> list[AddedItem]:
        levels = run_levels(self._collected, self._settings)
        unused = unused_settings(self._settings, self._declared_conditions)
        gates: list[AddedItem] = []
        for target, name in evaluation_names(self._collected).items():
            asked = self._asked([target], wanted)
            searches = asked.searches(target.marked.conditions[target.task])
            if asked.judge_the_policy or asked.verify or searches or wanted.get(target, False):
                planned = plan_target(target, name, (POLICY, BASELINE), levels, self._settings, self._agree)
                planned = replace(planned, plan=replace(planned.plan, unused_settings=unused))
                self.planned[target] = planned
                self.reported.append(planned)
                siblings = target.group.targets
                gates += evaluation_gates(planned, asked, self._asked(siblings, wanted).gate_suite(len(siblings)))
            elif target in wanted:
                self.planned[target] = plan_target(target, name, (POLICY,), levels, self._settings, self._agree)
        return gates

    def _plan_suites(self, items: Iterable[pytest.Item], wanted: _Wanted) -> list[AddedItem]:
        gated = set(map(self.suite_of, items))
        gates = []
        for group, name in suite_names(self._collected).items():
            count = len(group.targets)
            # A suite with some of its evaluations deselected would be a different number under the same name.
            if len(self._reported_names(group)) < count or (count == 1 and group not in gated):
                continue
            refuse_overlapping_seeds([self.planned[target].plan for target in group.targets])
            self.suites[group] = name
            if self._asked(group.targets, wanted).gate_suite(count):
                gates.append(suite_gate(group))
        return gates

    def _reported_names(self, group: Group) -> tuple[str, ...]:
        return tuple(each.plan.name for each in self.reported if each.target.group == group)

    def _wanted(self, items: Iterable[pytest.Item]) -> _Wanted:
        wanted: _Wanted = {}
        for item in items:
            targets = self._read_by(item)
            if "compare" not in self._settings.flags and not all(map(self._has_policy, targets)):
                item.add_marker(pytest.mark.skip(reason=NO_POLICY))
                continue
            view = view_of(item)
            is_replay = view is not None and view.replay
            for target in targets:
                wanted[target] = wanted.get(target, False) or not is_replay
        for marked in self._collected:
            if self._runs_without_items(marked):
                wanted |= dict.fromkeys(filter(self._has_policy, targets_of(marked)), True)
        return wanted

    def _has_policy(self, target: Target) -> bool:
        return reference(target, POLICY, self._settings) is not None

    def _runs_without_items(self, marked: MarkedNode) -> bool:
        if failed_last_time(self._config, marked):
            return True
        selecting = any(self._config.getoption(name, None) for name in ("keyword", "markexpr", "lf"))
        return marked in self._without_tests and not selecting

    def _put_gates_first(self, items: list[pytest.Item]) -> dict[str, frozenset[str]]:
        """Put each marker's rule items last, since they show what the gates needed. Returns each evaluation's gates."""
        readers: dict[str, set[str]] = {}
        last_place: dict[MarkedNode, int] = {}
        for place, item in enumerate(items):
            read = self.planned_for(item)
            last_place |= {planned.target.marked: place for planned in read}
            if not view_of(item):
                self.gated_by[item] = [planned.plan.name for planned in read]
                for planned in read:
                    readers.setdefault(planned.plan.name, set()).add(item.nodeid)
        places = {item: place for place, item in enumerate(items)}
        for item in items:
            if (view := view_of(item)) and view.target.marked in last_place:
                places[item] = last_place[view.target.marked]
        items.sort(key=lambda item: (places[item], view_of(item) is not None))
        return {name: frozenset(tests) for name, tests in readers.items()}


def _places_below(parent: object, items: Iterable[pytest.Item]) -> list[int]:
    return [place for place, item in enumerate(items) if parent in item.listchain()]


def _insert_last(item: pytest.Item, items: list[pytest.Item]) -> None:
    """Put an item after the others of its module or class."""
    places = _places_below(item.parent, items)
    items.insert(max(places, default=len(items)) + 1, item)


def _insert_with_rules(item: pytest.Item, marked: MarkedNode, items: list[pytest.Item]) -> None:
    """Put a rule's item with its class, or after the other rules, or first. No class is then set up twice."""
    depth = len(marked.node.listchain())
    below = _places_below(marked.node, items)
    own_classes = item.listchain()[depth:-1]
    # For each item of a rule, the outermost class that it is in, or the item itself.
    other_rules = [items[place].listchain()[depth] for place in below if view_of(items[place])]
    for node in (*reversed(own_classes), *other_rules[-1:]):
        if places := _places_below(node, items):
            items.insert(max(places) + 1, item)
            return
    items.insert(min(below, default=len(items)), item)


def _refuse_parametrized_rule(item: pytest.Function) -> None:
    if view_of(item) is None:
        return
    for name in item.callspec.params:
        if name != "episode":
            raise PolicyEvalError(
                f"the rule {item.originalname} is parametrized by {name}, but every episode has one "
                "verdict. For several tasks, give the marker a dict of them."
            )
