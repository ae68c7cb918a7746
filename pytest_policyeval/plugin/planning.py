"""From markers and settings to the plans that workers send to the ledger."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..policies.checkpoint import typed_options
from ..policies.sources import Source, locate
from ..records.errors import PolicyEvalError
from ..records.plan import BASELINE, POLICY, EvaluationPlan, Replay, evaluation_name
from .marker import Scope
from .options import OPTIONS, Settings
from .tools import describe_tools

_ROLES = {POLICY: "policy", BASELINE: "compare"}
# The flags that change an episode.
_REPLAYED = ("episodes", "batch", "seed", "actions", "device", "engine")


@dataclass(frozen=True)
class Target:
    """One task of one marker, in one split."""

    scope: Scope
    task: str
    split: str | None

    @property
    def id_prefix(self) -> str:
        return self.scope.id_prefix(self.task, self.split)


def targets_of(scope: Scope) -> list[Target]:
    return [Target(scope, task, split) for task in scope.tasks for split in scope.splits]


@dataclass(frozen=True, eq=False)
class Planned:
    target: Target
    plan: EvaluationPlan
    sources: Mapping[str, Source]


def evaluation_names(scopes: Iterable[Scope]) -> dict[Target, str]:
    """In the order of the report, which does not follow the order of the tests.

    Where two markers have a task of one name, each gets its module's or class's name in front.
    """
    targets = [target for scope in sorted(scopes, key=_long_name) for target in targets_of(scope)]
    plain = {target: evaluation_name(target.task, target.split) for target in targets}
    names = dict(plain)
    for qualifier in (_short_name, _long_name):
        taken = Counter(names.values())
        names |= {t: f"{qualifier(t.scope)}.{plain[t]}" for t in targets if taken[names[t]] > 1}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise PolicyEvalError(f"two evaluations are both named {twice[0]}. Collect each file once, or rename a task.")
    return names


def suite_names(scopes: Iterable[Scope]) -> dict[Scope, str]:
    """A suite is named for its module or class, and for its splits where they are not those of the marker."""
    ordered = sorted(scopes, key=_long_name)
    taken = Counter(map(_short_name, ordered))
    names = {}
    for scope in ordered:
        names[scope] = (_long_name if taken[_short_name(scope)] > 1 else _short_name)(scope) + " suite"
        if set(scope.splits) != set(scope.keywords.get("splits") or [None]):
            names[scope] += f" (only {', '.join(map(str, scope.splits))})"
    return names


def _short_name(scope: Scope) -> str:
    return scope.node.name.removesuffix(".py")


def _long_name(scope: Scope) -> str:
    """From the path, because node ids are not unique for files outside pytest's rootdir."""
    file = Path(os.path.relpath(scope.node.path, scope.node.config.invocation_params.dir)).as_posix()
    return "::".join([file, *(node.name for node in scope.node.listchain() if isinstance(node, pytest.Class))])


def reference(target: Target, role: str, settings: Settings) -> tuple[Any, Path] | None:
    """What names this side's policy, and the folder that it is relative to."""
    key = _ROLES[role]
    marked = target.scope.keywords.get(key)
    candidates = (
        (settings.flags.get(key), settings.flag_base),
        (marked[target.task] if isinstance(marked, Mapping) else marked, target.scope.node.path.parent),
        (settings.ini.get(key), settings.ini_base),
    )
    return next(((value, base) for value, base in candidates if value is not None), None)


def plan_evaluation(
    target: Target, name: str, roles: Iterable[str], settings: Settings, agree: Callable[[str, str], str]
) -> Planned:
    scope = target.scope
    references = {role: found for role in roles if (found := reference(target, role, settings))}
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
        checkpoints={role: source.plan for role, source in sources.items()},
        actions=settings.get("actions"),
        split=target.split,
        engine=settings.get("engine"),
        tools=describe_tools(scope.keywords.get("tools"), scope.node.path),
        replay=_replay(target, settings, sources[POLICY]) if scope.rules else None,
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
    flags += ["--policy-trust"] if settings.get("trust") else []
    flags += [f"--config-file={config.option.inifilename}"] if config.option.inifilename else []
    flags += [f"--override-ini={text}" for text in config.option.override_ini or () if "=" in text]
    baseline = (f"--compare={settings.flags['compare']}",) if "compare" in settings.flags else ()
    return Replay(node_ids, tuple(flags), owner, baseline)
