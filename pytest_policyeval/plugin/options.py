"""This module defines and reads the flags and the ini settings.

A flag overrides the marker, which overrides the ini setting.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.typed_rates import DECIMAL, parse_rate, parse_tolerance
from pytest_policyeval.base.validation import (
    MAX_BATCH,
    MAX_BUDGET,
    MAX_EPISODES,
    MAX_RECORDED,
    MAX_SEED,
    MAX_THREADS,
    action_mode,
    engine_name,
    on_off_or_auto,
    on_or_off,
    seconds,
    whole_number,
)
from pytest_policyeval.schema.choices import AskedChoice
from pytest_policyeval.schema.conditions.declared import typed_values
from pytest_policyeval.schema.conditions.sweep import AskedSweep
from pytest_policyeval.schema.origin import typed_tags

_USUAL_VIDEOS = 3
_ALL = "all"


def _whole_number_parser(low: int, high: int) -> Callable[[str, str], int]:
    def parse(text: str, name: str) -> int:
        if re.fullmatch(r"\d(_?\d){0,18}", text.strip()):
            return whole_number(int(text), name, low, high)
        # This refuses the text, with the usual message.
        return whole_number(text, name, low, high)

    return parse


def _seconds(text: str, name: str) -> float:
    if re.fullmatch(DECIMAL, text.strip()):
        return seconds(float(text), name)
    # This refuses the text, with the usual message.
    return seconds(text, name)


def _videos(text: str, name: str) -> int | str:
    if text.strip().lower() == _ALL:
        return _ALL
    return _whole_number_parser(0, MAX_RECORDED)(text, f"{name}, unless it is {_ALL},")


def _text(text: str, name: str) -> str:
    return text


def _names(text: str, name: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for part in text.split(",")))


class Option(NamedTuple):
    """An option is a flag that takes a value, and has an ini setting as its default."""

    flag: str
    metavar: str
    # It takes the text, and the name of the flag or the setting for its errors.
    parse: Callable[[str, str], Any]
    default: Any
    help: str


OPTIONS = {
    "policy": Option("--policy", "POLICY", _text, None, "the checkpoint or policy to evaluate"),
    "compare": Option("--compare", "POLICY", _text, None, "the baseline: a policy, or the report.json of a stored run"),
    "select": Option("--policy-select", "RUN_OR_PATTERN", _text, None, "evaluate the best of these checkpoints"),
    "bisect": Option("--policy-bisect", "RUN_OR_PATTERN", _text, None, "find the first of these that got worse"),
    "budget": Option(
        "--policy-budget",
        "N",
        _whole_number_parser(1, MAX_EPISODES),
        None,
        "the most episodes that a selection or a bisection may simulate",
    ),
    "tag": Option("--policy-tag", "KEY=VALUE", _text, None, "store this in the report; repeat it for several"),
    "episodes": Option("--episodes", "N", _whole_number_parser(1, MAX_EPISODES), 100, "episodes in each evaluation"),
    "require_success": Option(
        "--require-success", "RATE", parse_rate, None, "gate every evaluation on its success rate, as 0.9 or 90%%"
    ),
    "out": Option("--policy-out", "DIR", _text, "policyeval-results", "the results folder"),
    "seed": Option("--policy-seed", "S", _whole_number_parser(0, MAX_SEED), 0, "chooses another set of episodes"),
    "batch": Option(
        "--policy-batch",
        "N",
        _whole_number_parser(1, MAX_BATCH),
        64,
        "episodes that are simulated together; the warp engine takes more on a GPU",
    ),
    "threads": Option(
        "--policy-threads",
        "N",
        _whole_number_parser(1, MAX_THREADS),
        None,
        "physics threads in each worker (default: cores / workers)",
    ),
    "timeout": Option("--policy-timeout", "SECONDS", _seconds, None, "stop the run if one batch takes longer"),
    "record": Option(
        "--policy-record", "N", _whole_number_parser(0, MAX_RECORDED), 10, "episodes to record in each evaluation"
    ),
    "video": Option(
        "--policy-video",
        "N|all",
        _videos,
        None,
        f"recordings of the run that get camera frames (default: {_USUAL_VIDEOS}, or all with --policy-record)",
    ),
    "split": Option("--policy-split", "NAMES", _names, None, "the splits to evaluate, separated by commas"),
    "prices": Option("--policy-prices", "FILE", _text, None, "a JSON table of what tokens cost"),
    "leaderboard": Option("--policy-leaderboard", "FILE", _text, None, "append the run's score to this JSON file"),
    "device": Option("--policy-device", "DEVICE", _text, None, "the policy's torch device (default: cuda if present)"),
    "actions": Option("--policy-actions", "MODE", action_mode, "deterministic", "deterministic or sampled"),
    "engine": Option("--policy-engine", "ENGINE", engine_name, "cpu", "cpu or warp: what runs a MujocoTask's physics"),
    "warp_deterministic": Option(
        "--policy-warp-deterministic",
        "auto|on|off",
        on_off_or_auto,
        "auto",
        "whether Warp sums in a fixed order; auto leaves it off where that is costly",
    ),
    "adversary": Option("--policy-adversary", "POLICY", _text, None, "plays against both sides; repeat it for several"),
    "set": Option("--policy-set", "NAME=VALUE", _text, None, "fix a condition for the run; repeat it for several"),
    "sweep": Option(
        "--policy-sweep", "NAME[=LOW:HIGH:COUNT]", _text, None, "report a sweep of a condition; repeat it for several"
    ),
    "search": Option(
        "--policy-search",
        "BUDGET",
        _whole_number_parser(1, MAX_BUDGET),
        None,
        "gate every evaluation that has conditions on a search of this many episodes finding no failure",
    ),
    "tolerance": Option(
        "--policy-tolerance",
        "T",
        parse_tolerance,
        None,
        "gate every evaluation on being shown to lose at most this much",
    ),
    "cache": Option("--policy-cache", "DIR", _text, None, "keep finished batches here, and reuse them"),
    "spot_check": Option(
        "--policy-spot-check", "on|off", on_or_off, True, "replay a little of each evaluation, to find state that leaks"
    ),
    "ray": Option("--policy-ray", "ADDRESS", _text, None, "simulate on this Ray cluster; local starts one"),
}
# These options add a gate.
_GATING = ("require_success", "tolerance", "fail_if_worse", "verify", "search")
# These flags promise an evaluation.
_PROMISING = (
    *("policy", "compare", "select", "bisect", "budget", "require_success", "tolerance"),
    *("adversary", "set", "sweep", "search"),
)
# These flags may be given several times, and their ini settings have a line for each value.
_REPEATED = ("adversary", "set", "sweep", "tag")
_SWITCHES = {
    "fail_if_worse": ("--fail-if-worse", "gate every evaluation on not being clearly worse than the baseline"),
    "traces": ("--policy-traces", "write each episode's physics.jsonl and result.json"),
    "early_stop": ("--policy-early-stop", "simulate only until every gate is decided"),
    "verify": ("--policy-verify", "first check that the evaluation itself is sound"),
}
_DRY_RUN_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "markers",
    "help",
    "version",
    "cacheshow",
)


def add_options(parser: pytest.Parser) -> None:
    """Register every flag and ini setting with pytest."""
    group = parser.getgroup("policyeval", "policy evaluation")
    for key, option in OPTIONS.items():
        name = f"policyeval_{key}"
        action = "store"
        if key in _REPEATED:
            action = "append"
        # Values are checked later, and may be missing here: argparse's own refusals exit with 4.
        group.addoption(
            option.flag, dest=name, action=action, metavar=option.metavar, nargs="?", const="", help=_help(option)
        )
        parser.addini(name, f"default for {option.flag}")
    for key, (flag, text) in _SWITCHES.items():
        group.addoption(flag, dest=f"policyeval_{key}", action="store_true", help=text)
        parser.addini(f"policyeval_{key}", f"default for {flag}", type="bool", default=False)
    group.addoption(
        "--policy-trust", dest="policyeval_trust", action="store_true", help="let a checkpoint's pickled code run"
    )


def _help(option: Option) -> str:
    if option.default is None:
        return option.help
    if option.default is True:
        return f"{option.help} (default: on)"
    return f"{option.help} (default: {option.default})"


def asks_for_evaluation(namespace: object) -> bool:
    """Say whether the flags promise an evaluation, so that a run without one must not pass."""
    for key in _PROMISING:
        if getattr(namespace, f"policyeval_{key}", None) is not None:
            return True
    return any(getattr(namespace, f"policyeval_{key}", False) for key in ("fail_if_worse", "verify"))


def may_add_gates(config: pytest.Config) -> bool:
    """Say whether flags or ini settings may ask for gates. A setting that cannot be read is refused elsewhere."""
    try:
        return asks_for_evaluation(config.option) or any(_ini(config, f"policyeval_{key}") for key in _GATING)
    except PolicyEvalError:
        return False


@dataclass(frozen=True)
class Settings:
    """Settings hold the parsed flags and ini settings that were given, by key."""

    flags: dict[str, Any]
    ini: dict[str, Any]
    # What relative paths in flags, and in ini settings, start from.
    flag_base: Path
    ini_base: Path

    def get(self, key: str, marker: Any = None) -> Any:
        """Return the flag's value, or else the marker's, the ini setting's or the default."""
        for value in (self.flags.get(key), marker, self.ini.get(key)):
            if value is not None:
                return value
        if key in OPTIONS:
            return OPTIONS[key].default
        return None

    def path(self, key: str) -> Path | None:
        """Return a setting as a path, relative to where it was given."""
        value = self.get(key)
        if value is None:
            return None
        base = self.flag_base
        if key in self.ini and key not in self.flags:
            base = self.ini_base
        return base / Path(value).expanduser()

    @property
    def videos(self) -> int | None:
        """How many of the run's recordings get camera frames, or None for all."""
        videos: int | str | None = self.get("video")
        if isinstance(videos, int):
            return videos
        if videos == _ALL or "record" in {**self.flags, **self.ini}:
            return None
        return _USUAL_VIDEOS

    @property
    def fixed(self) -> dict[str, str]:
        """The typed value of each condition that is fixed for the run. A flag wins for a name that both have."""
        settings = typed_values(self.ini.get("set", ()), "policyeval_set")
        return settings | typed_values(self.flags.get("set", ()), "--policy-set")

    @property
    def sweeps(self) -> list[AskedSweep]:
        """The sweeps that are added to the reports."""
        return [AskedSweep.parse(text, "--policy-sweep") for text in self.get("sweep") or ()]

    @property
    def tags(self) -> dict[str, str]:
        """The tags of the settings and of the flags, which win for a key that both have."""
        settings = typed_tags(self.ini.get("tag", ()), "policyeval_tag")
        return settings | typed_tags(self.flags.get("tag", ()), "--policy-tag")

    @property
    def choosing(self) -> AskedChoice | None:
        """The selection or the bisection that gives the run its policy. Any flag that names one beats the settings."""
        given = self.flags
        if self.flags.keys().isdisjoint(("policy", "select", "bisect")):
            given = self.ini
        return AskedChoice.of(given.get("select"), given.get("bisect"), self.get("budget"), self.get("tolerance"))

    def check(self) -> None:
        """Refuse options that do not go together, before any test is collected."""
        _ = self.tags
        choosing = self.choosing
        if choosing is None:
            if "budget" in self.flags:
                raise PolicyEvalError("--policy-budget limits --policy-select or --policy-bisect. Give one of them.")
            return
        flag = OPTIONS[choosing.kind].flag
        if "policy" in self.flags:
            raise PolicyEvalError(f"{flag} chooses the policy, and --policy names one. Give one of the two.")
        if self.get("ray"):
            raise PolicyEvalError(f"{flag} does not run on Ray. Leave out --policy-ray, and spread it with -n.")

    @property
    def out(self) -> Path:
        """The results folder."""
        return self.path("out") or self.flag_base


def read_settings(config: pytest.Config, keys: tuple[str, ...] = tuple(OPTIONS)) -> Settings:
    """Parse the options that `keys` names, and all the switches."""
    flags: dict[str, Any] = {}
    ini: dict[str, Any] = {}
    for key in keys:
        name = f"policyeval_{key}"
        if (given := config.getoption(name)) is not None:
            flags[key] = _parse_flag(key, given)
        if text := _ini(config, name):
            ini[key] = _parse_ini(key, text)
    flags |= {key: True for key in (*_SWITCHES, "trust") if config.getoption(f"policyeval_{key}")}
    ini |= {key: True for key in _SWITCHES if _ini(config, f"policyeval_{key}")}
    ini_base = config.rootpath
    if config.inipath:
        ini_base = config.inipath.parent
    return Settings(flags, ini, config.invocation_params.dir, ini_base)


def _parse_flag(key: str, given: Any) -> Any:
    option = OPTIONS[key]
    texts = [given]
    if key in _REPEATED:
        texts = list(given)
    if not all(text.strip() for text in texts):
        raise PolicyEvalError(f"{option.flag} was given no value. If a variable should fill it, it is not set.")
    if key in _REPEATED:
        return texts
    return option.parse(given, option.flag)


def _parse_ini(key: str, text: str) -> Any:
    if key in _REPEATED:
        return [line.strip() for line in text.splitlines() if line.strip()]
    return OPTIONS[key].parse(text, f"policyeval_{key}")


def refuse_unknown_settings(config: pytest.Config) -> None:
    """Refuse a misspelled setting. pytest only warns, which would drop any gate that it asks for."""
    known = [f"policyeval_{key}" for key in (*OPTIONS, *_SWITCHES)]
    overridden = {text.partition("=")[0] for text in config.getoption("override_ini") or ()}
    for name in sorted({*config._get_unknown_ini_keys(), *overridden} - set(config._parser._inidict)):
        plain = name.lower().replace("-", "_")
        near = get_close_matches(plain, known, 1, 0.85)
        if near:
            raise PolicyEvalError(f"there is no setting {name}. Did you mean {near[0]}?")
        if plain.replace("_", "").startswith("policyeval"):
            raise PolicyEvalError(f"there is no setting {name}. pytest --help lists the settings.")


def _ini(config: pytest.Config, name: str) -> str:
    try:
        value = config.getini(name)
    except (TypeError, ValueError) as error:
        raise PolicyEvalError(f"{error}. Write numbers in {name} in quotes, and switches as true or false.") from None
    if value is None or value is False:
        return ""
    if isinstance(value, list):
        # This is how pyproject.toml gives a setting that has a line for each value.
        return "\n".join(map(str, value))
    return str(value)


def is_dry_run(config: pytest.Config) -> bool:
    """Say whether pytest was asked only to show something, and so runs no test."""
    return any(config.getoption(name, False) for name in _DRY_RUN_OPTIONS)
