"""From markers and settings to the plans that workers send to the ledger."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.eval_tools.discovery import describe_tools
from pytest_policyeval.plugin.options import OPTIONS, Settings
from pytest_policyeval.policies.references.checkpoint import typed_options
from pytest_policyeval.policies.references.resolve import Source, locate
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY, SHARED, EvaluationPlan, Replay, evaluation_name
from pytest_policyeval.schema.significance import shared_levels

from .marker import MarkedNode

_ROLES = {POLICY: "policy", BASELINE: "compare"}
# The flags that change an episode.
_REPLAYED = ("episodes", "batch", "seed", "actions", "device", "engine")


@dataclass(frozen=True)
class Target:
    """One task of one marker, in one split, against one adversary."""

    scope: MarkedNode
    task: str
    split: str | None
    opponent: str | None

    @property
    def id_prefix(self) -> str:
        return self.scope.id_prefix(self.task, self.split, self.opponent)

    @property
    def group(self) -> "Group":
        return Group(self.scope, self.opponent)


@dataclass(frozen=True)
class Group:
    """What a suite pools. Adversaries are not pooled: they meet the same starts, which would count several times."""

    scope: MarkedNode
    opponent: str | None

    @property
    def targets(self) -> list[Target]:
        return [target for target in targets_of(self.scope) if target.opponent == self.opponent]


def targets_of(scope: MarkedNode) -> list[Target]:
    return [Target(scope, *each) for each in product(scope.tasks, scope.splits, scope.opponents)]


def groups_of(scope: MarkedNode) -> list[Group]:
    return [Group(scope, opponent) for opponent in scope.opponents]


@dataclass(frozen=True, eq=False)
class Planned:
    target: Target
    plan: EvaluationPlan
    sources: Mapping[str, Source]


def evaluation_names(scopes: Iterable[MarkedNode]) -> dict[Target, str]:
    """In the order of the report, which does not follow the order of the tests.

    Where two markers have a task of one name, each gets its module's or class's name in front.
    """
    targets = [target for scope in sorted(scopes, key=_long_name) for target in targets_of(scope)]
    plain = {target: evaluation_name(target.task, target.split, target.opponent) for target in targets}
    names = dict(plain)
    for qualifier in (_short_name, _long_name):
        taken = Counter(names.values())
        names |= {t: f"{qualifier(t.scope)}.{plain[t]}" for t in targets if taken[names[t]] > 1}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise PolicyEvalError(f"two evaluations are both named {twice[0]}. Collect each file once, or rename a task.")
    return names


def suite_names(scopes: Iterable[MarkedNode]) -> dict[Group, str]:
    """A suite is named for its module or class, and for its splits where they are not those of the marker."""
    ordered = sorted(scopes, key=_long_name)
    taken = Counter(map(_short_name, ordered))
    names = {}
    for scope in ordered:
        names[scope] = (_long_name if taken[_short_name(scope)] > 1 else _short_name)(scope) + " suite"
        if set(scope.splits) != set(scope.keywords.get("splits") or [None]):
            names[scope] += f" (only {', '.join(map(str, scope.splits))})"
    return {
        group: name + (f" vs {group.opponent}" if group.opponent else "")
        for scope, name in names.items()
        for group in groups_of(scope)
    }


def run_levels(scopes: Iterable[MarkedNode], settings: Settings) -> tuple[float, float]:
    """From what was collected, so that selecting tests cannot change a verdict."""
    groups = [group for scope in scopes for group in groups_of(scope)]
    compared = [sum(all(reference(each, role, settings) for role in _ROLES) for each in g.targets) for g in groups]
    return shared_levels(sum(compared), sum(count > 1 for count in compared))


def _short_name(scope: MarkedNode) -> str:
    return scope.node.name.removesuffix(".py")


def _long_name(scope: MarkedNode) -> str:
    """From the path, because node ids are not unique for files outside pytest's rootdir."""
    file = Path(os.path.relpath(scope.node.path, scope.node.config.invocation_params.dir)).as_posix()
    return "::".join([file, *(node.name for node in scope.node.listchain() if isinstance(node, pytest.Class))])


def reference(target: Target, role: str, settings: Settings) -> tuple[Any, Path] | None:
    """What names this side's policy, and the folder that it is relative to."""
    if role == ADVERSARY:
        if (opponent := target.scope.opponents[target.opponent]) is None:
            return None
        return opponent.value[target.task] if isinstance(opponent.value, Mapping) else opponent.value, opponent.base
    key = _ROLES[role]
    marked = target.scope.keywords.get(key)
    candidates = (
        (settings.flags.get(key), settings.flag_base),
        (marked[target.task] if isinstance(marked, Mapping) else marked, target.scope.node.path.parent),
        (settings.ini.get(key), settings.ini_base),
    )
    return next(((value, base) for value, base in candidates if value is not None), None)


def plan_evaluation(
    target: Target,
    name: str,
    roles: Iterable[str],
    levels: tuple[float, float],
    settings: Settings,
    agree: Callable[[str, str], str],
) -> Planned:
    scope = target.scope
    references = {role: found for role in (*roles, ADVERSARY) if (found := reference(target, role, settings))}
    if POLICY not in references:
        raise PolicyEvalError(f"{name} has no policy to evaluate. Give one with --policy=new.pt.")
    sources = {role: locate(value, base, target.task, agree) for role, (value, base) in references.items()}
    plan = EvaluationPlan(
        name=name,
        task=target.task,
        episodes=settings.get("episodes", scope.keywords.get("episodes")),
        batch=settings.get("batch", scope.keywords.get("batch")),
        seed=settings.get("seed"),
        rules=tuple(rule.name for rule in scope.rules),
        checkpoints={role: source.plan for role, source in sources.items() if role != ADVERSARY},
        actions=settings.get("actions"),
        split=target.split,
        engine=settings.get("engine"),
        adversary=sources[ADVERSARY].plan if ADVERSARY in sources else None,
        contest=name.removesuffix(evaluation_name("", None, target.opponent)) if target.opponent else None,
        level=levels[0],
        suite_level=levels[1],
        early_stop=bool(settings.get("early_stop")),
        seeding=scope.keywords.get("seeds") or SHARED,
        clip=scope.keywords.get("clip"),
        allow_infinite=bool(scope.keywords.get("allow_infinite")),
        spot_check=settings.get("spot_check"),
        tools=describe_tools(scope.keywords.get("tools"), scope.node.path),
        replay=_replay(target, settings, sources[POLICY]),
    )
    return Planned(target, plan, sources)


def _replay(target: Target, settings: Settings, source: Source) -> Replay:
    scope, config = target.scope, target.scope.node.config
    owner = _long_name(scope)
    owner = f"./{owner}" if owner[0] in "-@" else owner
    node_ids = {rule.name: "::".join([owner, *rule.path]) + f"[{target.id_prefix}episode-" for rule in scope.rules}
    flags = []
    if "policy" in settings.flags:
        flags.append(f"--policy={source.typed}")
    elif (
        str(source.checkpoint.reference).endswith((":best", ":latest"))
        and source.path
        and not callable(source.checkpoint.load)
    ):
        # By the time of the replay, training may have saved a later one.
        flags.append(f"--policy={os.path.relpath(source.path, settings.flag_base)}{typed_options(source.checkpoint)}")
    flags += [f"{OPTIONS[key].flag}={settings.flags[key]}" for key in _REPLAYED if key in settings.flags]
    flags += [f"--policy-split={','.join(settings.flags['split'])}"] if "split" in settings.flags else []
    flags += [f"--policy-adversary={each}" for each in settings.flags.get("adversary", ())]
    flags += ["--policy-trust"] if settings.get("trust") else []
    flags += [f"--config-file={config.option.inifilename}"] if config.option.inifilename else []
    flags += [f"--override-ini={text}" for text in config.option.override_ini or () if "=" in text]
    whole = [f"--compare={settings.flags['compare']}"] if "compare" in settings.flags else []
    # Without its gates, running a red evaluation again would turn it green.
    whole += [
        f"{OPTIONS[key].flag}={config.getoption(f'policyeval_{key}')}"
        for key in ("require_success", "tolerance")
        if key in settings.flags
    ]
    whole += ["--fail-if-worse"] if config.getoption("policyeval_fail_if_worse") else []
    return Replay(node_ids, tuple(flags), owner, tuple(whole))
