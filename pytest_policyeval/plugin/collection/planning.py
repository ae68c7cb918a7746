"""From a target and the settings to its plan, with the commands that replay it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.plugin.options import OPTIONS, Settings
from pytest_policyeval.policies.references.checkpoint import can_be_typed, typed_options
from pytest_policyeval.policies.references.resolve import AgreeOnValue, Source, locate
from pytest_policyeval.run.eval_tools.discovery import describe_tools
from pytest_policyeval.run.planning import (
    EpisodeOptions,
    plan_evaluation,
    stored_report,
    with_conditions,
    with_stored_baseline,
    with_sweeps,
)
from pytest_policyeval.schema.plan import ADVERSARY, BASELINE, POLICY, SHARED, ReplayCommands, evaluation_name
from pytest_policyeval.tasks.gymnasium.task import bank_of

from .marker import MarkedNode
from .targets import Planned, Target, long_name, reference

_FLAGS_THAT_CHANGE_EPISODES = ("episodes", "batch", "seed", "actions", "device", "engine", "warp_deterministic")
_USUAL_CASES_FILE = "cases.json"


def plan_target(
    target: Target,
    name: str,
    roles: Iterable[str],
    levels: tuple[float, float],
    settings: Settings,
    agree: AgreeOnValue,
) -> Planned:
    """Find and hash the players of `roles`, and any adversary, and plan the evaluation."""
    marked = target.marked
    given = {role: found for role in (*roles, ADVERSARY) if (found := reference(target, role, settings))}
    if POLICY not in given:
        raise PolicyEvalError(f"{name} has no policy to evaluate. Give one with --policy=new.pt.")
    report = None
    if BASELINE in given:
        report = stored_report(*given[BASELINE], target.task)
    stored = given.pop(BASELINE) if report else None
    sources = {role: locate(each.value, each.base, target.task, agree) for role, each in given.items()}
    rules = [rule.name for rule in marked.rules]
    options = _episode_options(marked, settings, agree)
    plan = plan_evaluation(name, target.task, target.split, rules, sources, options, levels)
    if report and stored:
        plan = with_stored_baseline(plan, stored.value, report)
    plan = with_conditions(plan, marked.conditions[target.task], settings.fixed, "--policy-set")
    plan = with_sweeps(plan, settings.sweeps, "--policy-sweep")
    if target.adversary:
        plan = replace(plan, adversary_set=name.removesuffix(evaluation_name("", None, target.adversary)))
    tools = describe_tools(marked.keywords.get("tools"), marked.node.path)
    bank = bank_of(marked.tasks[target.task])
    replay = _replay(target, settings, sources[POLICY])
    if marked.has_gpu_default(settings):
        # On another GPU, or on none, the default is another width.
        replay = replace(replay, flags=(*replay.flags, f"--policy-batch={plan.batch}"))
    plan = replace(plan, bank=bank, tools=tools, replay=replay)
    return Planned(target, plan, sources)


def _episode_options(marked: MarkedNode, settings: Settings, agree: AgreeOnValue) -> EpisodeOptions:
    keywords = marked.keywords
    return EpisodeOptions(
        episodes=marked.episodes(settings),
        batch=marked.planned_batch(settings, agree),
        seed=settings.get("seed"),
        actions=settings.get("actions"),
        engine=settings.get("engine"),
        warp_deterministic=settings.get("warp_deterministic"),
        early_stop=bool(settings.get("early_stop")),
        spot_check=settings.get("spot_check"),
        hardware=bool(keywords.get("hardware")),
        seeds=keywords.get("seeds") or SHARED,
        clip=keywords.get("clip"),
        allow_infinite=bool(keywords.get("allow_infinite")),
    )


def _replay(target: Target, settings: Settings, source: Source) -> ReplayCommands:
    marked = target.marked
    owner = long_name(marked)
    # pytest would take these for a flag, or for a file of arguments.
    if owner.startswith(("-", "@")):
        owner = f"./{owner}"
    node_ids = {rule.name: "::".join([owner, *rule.path]) + f"[{target.id_prefix}episode-" for rule in marked.rules}
    flags = _policy_flag(settings, source) + _episode_flags(marked.node.config, settings)
    cases_file = marked.cases_file or marked.node.path.with_name(_USUAL_CASES_FILE)
    return ReplayCommands(
        node_ids,
        tuple(flags),
        owner,
        run_flags=tuple(_whole_run_flags(marked.node.config, settings)),
        results=_typed_path(settings.out, settings),
        cases_file=_typed_path(cases_file, settings),
    )


def _typed_path(path: Path, settings: Settings) -> str:
    """Return a path as a command that starts where the run did would name it."""
    typed = os.path.relpath(path, settings.flag_base)
    if typed.startswith(".."):
        return str(path)
    if typed.startswith("-"):
        return f"./{typed}"
    return typed


def _policy_flag(settings: Settings, source: Source) -> list[str]:
    if "policy" in settings.flags:
        return [f"--policy={source.typed}"]
    checkpoint = source.checkpoint
    names_a_run = str(checkpoint.reference).endswith((":best", ":latest"))
    if names_a_run and source.path and can_be_typed(checkpoint):
        # By the time of the replay, training may have saved a later one.
        return [f"--policy={os.path.relpath(source.path, settings.flag_base)}{typed_options(checkpoint)}"]
    return []


def _episode_flags(config: pytest.Config, settings: Settings) -> list[str]:
    given = settings.flags
    flags = [f"{OPTIONS[key].flag}={given[key]}" for key in _FLAGS_THAT_CHANGE_EPISODES if key in given]
    if "split" in given:
        flags.append(f"--policy-split={','.join(given['split'])}")
    flags += [f"--policy-adversary={each}" for each in given.get("adversary", ())]
    flags += [f"--policy-set={each}" for each in given.get("set", ())]
    if settings.get("trust"):
        flags.append("--policy-trust")
    if config.option.inifilename:
        flags.append(f"--config-file={config.option.inifilename}")
    return flags + [f"--override-ini={text}" for text in config.option.override_ini or () if "=" in text]


def _whole_run_flags(config: pytest.Config, settings: Settings) -> list[str]:
    """Return the baseline and the gates. Without its gates, running a red evaluation again would turn it green."""
    flags = []
    if "compare" in settings.flags:
        flags.append(f"--compare={settings.flags['compare']}")
    for key in ("require_success", "tolerance", "search"):
        if key in settings.flags:
            flags.append(f"{OPTIONS[key].flag}={config.getoption(f'policyeval_{key}')}")
    if config.getoption("policyeval_fail_if_worse"):
        flags.append("--fail-if-worse")
    if config.getoption("policyeval_verify"):
        flags.append("--policy-verify")
    return flags
