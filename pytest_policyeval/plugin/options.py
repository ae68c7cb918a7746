"""Flags and ini settings. A flag beats the marker, which beats the ini setting."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import (
    MAX_BATCH,
    MAX_EPISODES,
    MAX_RECORDED,
    MAX_SEED,
    MAX_THREADS,
    action_mode,
    engine_name,
    on_or_off,
    seconds,
    whole_number,
)

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"


def parse_rate(text: str, name: str) -> float:
    match = re.fullmatch(rf"({_DECIMAL}) ?(%?)", text.strip(), re.ASCII)
    # In binary, 57 / 100 and 0.57 are the same number but 8.7 / 100 and 0.087 are not.
    rate = match and Decimal(match[1] + ("e-2" if match[2] else ""))
    if rate is None or rate > 1:
        raise PolicyEvalError(f"{name} must be a rate from 0 to 1, written as 0.9 or 90%, not {text!r}.")
    return float(rate)


def _tolerance(text: str, name: str) -> float:
    if (rate := parse_rate(text, name)) in (0, 1):
        raise PolicyEvalError(f"{name} must be above 0 and below 1, such as 0.05 or 5% for 5 points, not {text!r}.")
    return rate


def _whole(low: int, high: int) -> Callable[[str, str], int]:
    def parse(text: str, name: str) -> int:
        return whole_number(int(text) if re.fullmatch(r"\d(_?\d){0,18}", text.strip()) else text, name, low, high)

    return parse


def _seconds(text: str, name: str) -> float:
    return seconds(float(text) if re.fullmatch(_DECIMAL, text.strip()) else text, name)


def _text(text: str, name: str) -> str:
    return text


def _names(text: str, name: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for part in text.split(",")))


class Option(NamedTuple):
    flag: str
    metavar: str
    parse: Callable[[str, str], Any]
    default: Any
    help: str


OPTIONS = {
    "policy": Option("--policy", "POLICY", _text, None, "the checkpoint or policy to evaluate"),
    "compare": Option("--compare", "POLICY", _text, None, "the baseline, which runs the same episodes"),
    "episodes": Option("--episodes", "N", _whole(1, MAX_EPISODES), 100, "episodes in each evaluation"),
    "require_success": Option(
        "--require-success", "RATE", parse_rate, None, "gate every evaluation on its success rate, as 0.9 or 90%%"
    ),
    "out": Option("--policy-out", "DIR", _text, "policyeval-results", "the results folder"),
    "seed": Option("--policy-seed", "S", _whole(0, MAX_SEED), 0, "chooses another set of episodes"),
    "batch": Option("--policy-batch", "N", _whole(1, MAX_BATCH), 64, "episodes that are simulated together"),
    "threads": Option(
        "--policy-threads",
        "N",
        _whole(1, MAX_THREADS),
        None,
        "physics threads in each worker (default: cores / workers)",
    ),
    "timeout": Option("--policy-timeout", "SECONDS", _seconds, None, "stop the run if one batch takes longer"),
    "record": Option("--policy-record", "N", _whole(0, MAX_RECORDED), 10, "episodes to record in each evaluation"),
    "split": Option("--policy-split", "NAMES", _names, None, "the splits to evaluate, separated by commas"),
    "prices": Option("--policy-prices", "FILE", _text, None, "a JSON table of what tokens cost"),
    "leaderboard": Option("--policy-leaderboard", "FILE", _text, None, "append the run's score to this JSON file"),
    "device": Option("--policy-device", "DEVICE", _text, None, "the policy's torch device (default: cuda if present)"),
    "actions": Option("--policy-actions", "MODE", action_mode, "deterministic", "deterministic or sampled"),
    "engine": Option("--policy-engine", "ENGINE", engine_name, "cpu", "cpu or warp: what runs a MujocoTask's physics"),
    "adversary": Option("--policy-adversary", "POLICY", _text, None, "plays against both sides; repeat it for several"),
    "tolerance": Option(
        "--policy-tolerance", "T", _tolerance, None, "gate every evaluation on being shown to lose at most this much"
    ),
    "cache": Option("--policy-cache", "DIR", _text, None, "keep finished batches here, and reuse them"),
    "spot_check": Option(
        "--policy-spot-check", "on|off", on_or_off, True, "replay a little of each evaluation, to find state that leaks"
    ),
    "ray": Option("--policy-ray", "ADDRESS", _text, None, "simulate on this Ray cluster; local starts one"),
}
_GATING = ("require_success", "tolerance", "fail_if_worse", "verify")
# This flag may be given several times, and its ini setting has a line for each value.
_REPEATED = "adversary"
_SWITCHES = {
    "fail_if_worse": ("--fail-if-worse", "gate every evaluation on not being clearly worse than the baseline"),
    "traces": ("--policy-traces", "write each episode's physics.jsonl and result.json"),
    "early_stop": ("--policy-early-stop", "simulate only until every gate is decided"),
    "verify": ("--policy-verify", "first check that the evaluation itself is sound"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("policyeval", "policy evaluation")
    for key, option in OPTIONS.items():
        default = "on" if option.default is True else option.default
        text = option.help if default is None else f"{option.help} (default: {default})"
        # Values are checked later, and may be missing here: argparse's own refusals exit with 4.
        name, action = f"policyeval_{key}", "append" if key == _REPEATED else "store"
        group.addoption(option.flag, dest=name, action=action, metavar=option.metavar, nargs="?", const="", help=text)
        parser.addini(name, f"default for {option.flag}")
    for key, (flag, text) in _SWITCHES.items():
        group.addoption(flag, dest=f"policyeval_{key}", action="store_true", help=text)
        parser.addini(f"policyeval_{key}", f"default for {flag}", type="bool", default=False)
    group.addoption(
        "--policy-trust", dest="policyeval_trust", action="store_true", help="let a checkpoint's pickled code run"
    )


def asks_for_evaluation(namespace: object) -> bool:
    """Whether the flags promise an evaluation, so that a run without one must not pass."""
    given = (
        getattr(namespace, f"policyeval_{key}", None)
        for key in ("policy", "compare", "require_success", "tolerance", "adversary")
    )
    switches = (getattr(namespace, f"policyeval_{key}", False) for key in ("fail_if_worse", "verify"))
    return any(value is not None for value in given) or any(switches)


def may_add_gates(config: pytest.Config) -> bool:
    """Say whether flags or ini settings may ask for gates. A setting that cannot be read is refused elsewhere."""
    try:
        return asks_for_evaluation(config.option) or any(_ini(config, f"policyeval_{key}") for key in _GATING)
    except PolicyEvalError:
        return False


@dataclass(frozen=True)
class Settings:
    flags: dict[str, Any]
    ini: dict[str, Any]
    # What relative paths in flags, and in ini settings, start from.
    flag_base: Path
    ini_base: Path

    def get(self, key: str, marker: Any = None) -> Any:
        default = OPTIONS[key].default if key in OPTIONS else None
        values = (self.flags.get(key), marker, self.ini.get(key), default)
        return next((value for value in values if value is not None), None)

    def path(self, key: str) -> Path | None:
        base = self.ini_base if key in self.ini and key not in self.flags else self.flag_base
        return None if self.get(key) is None else base / Path(self.get(key)).expanduser()

    @property
    def out(self) -> Path:
        return self.path("out") or self.flag_base


def read_settings(config: pytest.Config, keys: tuple[str, ...] = tuple(OPTIONS)) -> Settings:
    flags: dict[str, Any] = {}
    ini: dict[str, Any] = {}
    for key in keys:
        option, name = OPTIONS[key], f"policyeval_{key}"
        if (given := config.getoption(name)) is not None:
            if not all(text.strip() for text in (given if key == _REPEATED else [given])):
                raise PolicyEvalError(f"{option.flag} was given no value. If a variable should fill it, it is not set.")
            flags[key] = list(given) if key == _REPEATED else option.parse(given, option.flag)
        if text := _ini(config, name):
            ini[key] = (
                [*filter(None, map(str.strip, text.splitlines()))] if key == _REPEATED else option.parse(text, name)
            )
    flags |= {key: True for key in (*_SWITCHES, "trust") if config.getoption(f"policyeval_{key}")}
    ini |= {key: True for key in _SWITCHES if _ini(config, f"policyeval_{key}")}
    return Settings(
        flags, ini, config.invocation_params.dir, config.inipath.parent if config.inipath else config.rootpath
    )


def refuse_unknown_settings(config: pytest.Config) -> None:
    """pytest only warns of a misspelled setting, which would drop the gate that it was meant to ask for."""
    known = [f"policyeval_{key}" for key in (*OPTIONS, *_SWITCHES)]
    overridden = {text.partition("=")[0] for text in config.getoption("override_ini") or ()}
    for name in sorted({*config._get_unknown_ini_keys(), *overridden} - set(config._parser._inidict)):
        plain = name.lower().replace("-", "_")
        near = get_close_matches(plain, known, 1, 0.85)
        if near or plain.replace("_", "").startswith("policyeval"):
            cure = f"Did you mean {near[0]}?" if near else "pytest --help lists the settings."
            raise PolicyEvalError(f"there is no setting {name}. {cure}")


def _ini(config: pytest.Config, name: str) -> str:
    try:
        value = config.getini(name)
    except (TypeError, ValueError) as error:
        raise PolicyEvalError(f"{error}. Write numbers in {name} in quotes, and switches as true or false.") from None
    return "" if value is None or value is False else str(value)


def is_dry_run(config: pytest.Config) -> bool:
    """pytest was asked to show something, and runs no test."""
    shows = (
        "collectonly",
        "setuponly",
        "setupplan",
        "showfixtures",
        "show_fixtures_per_test",
        "markers",
        "help",
        "version",
    )
    return any(config.getoption(name, False) for name in (*shows, "cacheshow"))


def replayed_ids(config: pytest.Config) -> list[tuple[Path, str]]:
    """The episodes that were asked for by node id, as (file, the rest of the id)."""
    parts = (str(argument).partition("::") for argument in config.args)
    return [
        ((config.invocation_params.dir / file).resolve(), rest)
        for file, _, rest in parts
        if re.search(r"[\[-]episode-\d+\]$", rest)
    ]


def narrowed_files(config: pytest.Config) -> set[Path]:
    """Return the files of which only some class or test was asked for."""
    parts = [str(argument).partition("::") for argument in config.args]
    paths = [((config.invocation_params.dir / file).resolve(), rest) for file, _, rest in parts]
    return {path for path, rest in paths if rest} - {path for path, rest in paths if not rest}
