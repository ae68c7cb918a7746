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
from ..records.plan import BASELINE, POLICY, EvaluationPlan, Replay
from .marker import Scope
from .options import OPTIONS, Settings

_ROLES = {POLICY: "policy", BASELINE: "compare"}
# The flags that change an episode.
_REPLAYED = ("episodes", "batch", "seed", "actions", "device")


@dataclass(frozen=True)
class Target:
    """One task of one marker."""

    scope: Scope
    task: str


@dataclass(frozen=True, eq=False)
class Planned:
    target: Target
    plan: EvaluationPlan
    sources: Mapping[str, Source]


def evaluation_names(scopes: Iterable[Scope]) -> dict[Target, str]:
    """In the order of the report, which does not follow the order of the tests.

    Where two markers have a task of one name, each gets its module's or class's name in front.
    """
    targets = [Target(scope, task) for scope in sorted(scopes, key=lambda s: s.node.nodeid) for task in scope.tasks]
    names = {target: target.task for target in targets}
    for qualifier in (lambda node: node.name.removesuffix(".py"), lambda node: node.nodeid):
        taken = Counter(names.values())
        names |= {t: f"{qualifier(t.scope.node)}.{t.task}" for t in targets if taken[names[t]] > 1}  # type: ignore[no-untyped-call]
    return names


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
        replay=_replay(target, settings, sources[POLICY]) if scope.rules else None,
    )
    return Planned(target, plan, sources)


def _replay(target: Target, settings: Settings, source: Source) -> Replay:
    scope, config = target.scope, target.scope.node.config
    file = os.path.relpath(scope.node.path, settings.flag_base)
    owner = [file if file[0] not in "-@" else f"./{file}"]
    owner += [node.name for node in scope.node.listchain() if isinstance(node, pytest.Class)]
    node_ids = {
        rule.name: "::".join([*owner, *rule.path]) + f"[{scope.id_prefix(target.task)}episode-" for rule in scope.rules
    }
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
    flags += ["--policy-trust"] if settings.get("trust") else []
    flags += [f"--config-file={config.option.inifilename}"] if config.option.inifilename else []
    flags += [f"--override-ini={text}" for text in config.option.override_ini or () if "=" in text]
    baseline = (f"--compare={settings.flags['compare']}",) if "compare" in settings.flags else ()
    return Replay(node_ids, tuple(flags), "::".join(owner), baseline)
