"""Choosing `RUN:best` and `RUN:latest` among the checkpoints that a trainer left in its folder."""

import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.known_formats import CHECKPOINT_SUFFIXES

from .lightning import newest_rankings, read_trainer_states, recorded_best, several_runs_error

_LEROBOT_MODEL = "pretrained_model"
_MAX_DEPTH = 4
# As in 150, 1.5M or 2e5.
_COUNT = r"(\d+(?:\.\d+)?(?:[kKM]|e\d\d?)(?![A-Za-z\d])|\d+)"
_SUFFIX_TO_EXPONENT = str.maketrans({"k": "e3", "K": "e3", "M": "e6"})
# Lightning's step=150, and the 150_steps of Stable-Baselines3's callback.
_LABELLED_STEP = (re.compile(rf"step[=_-]?{_COUNT}"), re.compile(rf"{_COUNT}_steps"))
# The number that ends a name, as in rsl_rl's model_150.pt.
_LAST_NUMBER = re.compile(rf"(?<![\d.])(?<!-v){_COUNT}(?:-v\d+)?$")
# In ppo_2_000_steps, the 2 may be a seed or a part of the step.
_GROUPED_STEP = re.compile(r"\d_000_steps|step[=_-]?\d+(_\d{3})*_000")
# mjlab names a run's ONNX export after the time at which the run began.
_DATED_EXPORT = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d.*\.onnx")


def pick_from_run(run: Path, which: str) -> Path:
    """Return one checkpoint of a run. File times are never used, because copying changes them.

    Args:
        run: The trainer's output folder.
        which: `"best"` or `"latest"`.
    """
    checkpoints = _find_checkpoints(run)
    choose = {"best": _best, "latest": _latest}[which]
    matches = choose(run, checkpoints)
    if len(matches) != 1:
        raise _no_single_match_error(run, which, matches, checkpoints)
    # A link such as `last` moves while training goes on, and does not say which step was evaluated.
    for path in checkpoints:
        if path.resolve() == matches[0].resolve() and not _is_link(path):
            return path
    return matches[0]


class RunCheckpoint(NamedTuple):
    """One checkpoint of a training run."""

    path: Path
    step: int | None
    # Whether it is the one that training ended with.
    is_final: bool
    # Whether it is named as the best, so that it is a copy of some step.
    is_best: bool
    # What its name has before the step, or None if the step is not from there.
    prefix: str | None


def checkpoints_below(folder: Path) -> list[Path]:
    """Return the checkpoints in and below a folder, or the folder itself if that is one."""
    if folder.name == _LEROBOT_MODEL:
        return [folder]
    return _find_checkpoints(folder)


def in_training_order(paths: Sequence[Path]) -> list[RunCheckpoint]:
    """Return some checkpoints by their steps, each once. Those without a step follow, the final one last."""
    kept = _without_duplicates(paths)
    run = Path(os.path.commonpath([path.parent for path in kept]))
    states = read_trainer_states(run, kept)
    is_ambiguous = _has_ambiguous_steps(path for path in kept if _step_in_name(path) is not None)
    found = []
    for path in kept:
        is_best = _is_named_best(path)
        is_final = _is_final(path)
        step, prefix = None, None
        match = _step_match(path)
        if path in states:
            step = states[path].step
        elif match and not (is_best or is_ambiguous) and (_has_labelled_step(path) or not is_final):
            step, prefix = _step_in_name(path), _name(path)[: match.start(1)]
        found.append(RunCheckpoint(path, step, is_final, is_best, prefix))
    return sorted(found, key=lambda each: (each.step is None, each.step or 0, each.is_final))


def refuse_several_runs(run: Path, checkpoints: Iterable[RunCheckpoint]) -> None:
    """Raise if the checkpoints that have steps lie in several folders."""
    _refuse_several_folders(run, [each.path for each in checkpoints if each.step is not None and not each.is_best])


def _best(run: Path, checkpoints: list[Path]) -> list[Path]:
    """Return the checkpoints that may be the best, by their names or by Lightning's records."""
    named_best = [path for path in checkpoints if _is_named_best(path)]
    if len(named_best) == 1:
        return named_best
    states = read_trainer_states(run, checkpoints)
    if not any(state.rankings for state in states.values()):
        if states and not named_best:
            raise PolicyEvalError(
                f"the checkpoints in {run} record no best one: Lightning's ModelCheckpoint needs a monitor for that, "
                "and save_weights_only off. Use :latest, or name the file itself."
            )
        return named_best
    best: set[Path] = set()
    for ranking in newest_rankings(run, states):
        paths = recorded_best(ranking, checkpoints)
        if not paths:
            raise PolicyEvalError(
                f"the best checkpoint by {ranking['monitor']} was {ranking['best_model_path']}, which is not in {run}. "
                "Copy it there, or name another file."
            )
        best.update(paths)
    return sorted(best)


def _latest(run: Path, checkpoints: list[Path]) -> list[Path]:
    """Return the checkpoints that may be the latest, by Lightning's records or by their names."""
    _refuse_several_folders(run, [path for path in checkpoints if path.name == _LEROBOT_MODEL])
    final = [path for path in checkpoints if _is_final(path)]
    if len(final) > 1:
        return final

    states = read_trainer_states(run, checkpoints)
    if states:
        # Lightning's names need not hold the step, and last.ckpt can be older than another callback's file.
        newest_rankings(run, states)  # This refuses a mix of several runs.
        _refuse_several_folders(run, states)
        newest = _at_last_step({path: state.step for path, state in states.items()})
        return [path for path in newest if path in final] or newest
    if final:
        return final

    steps = {}
    for path in checkpoints:
        step = _step_in_name(path)
        if step is not None and not _is_named_best(path):
            steps[path] = step
    _refuse_several_folders(run, steps)
    if _has_ambiguous_steps(steps):
        return list(steps)
    return _at_last_step(steps)


def _at_last_step(steps: dict[Path, int]) -> list[Path]:
    last = max(steps.values(), default=None)
    return [path for path, step in steps.items() if step == last]


def _refuse_several_folders(run: Path, checkpoints: Iterable[Path]) -> None:
    if len({_entry(path).parent for path in checkpoints}) > 1:
        raise several_runs_error(run)


def _find_checkpoints(folder: Path, depth: int = _MAX_DEPTH) -> list[Path]:
    checkpoints = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in (f"{_LEROBOT_MODEL}_ema", "training_state"):
            continue
        # A link that leads nowhere counts, so that it is named, and no other is taken in its place.
        is_file = path.is_file() or not path.exists()
        if path.name == _LEROBOT_MODEL or (is_file and path.suffix in CHECKPOINT_SUFFIXES):
            checkpoints.append(path)
        elif path.is_dir() and depth > 1:
            checkpoints += _find_checkpoints(path, depth - 1)
    return checkpoints


def _without_duplicates(paths: Sequence[Path]) -> list[Path]:
    """Return one path for each checkpoint, sorted. Its own name is preferred to a link such as `last`."""
    by_target: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: (_is_link(path), path)):
        by_target.setdefault(path.resolve(), path)
    return sorted(by_target.values())


def _is_link(path: Path) -> bool:
    return path.is_symlink() or path.parent.is_symlink()


def _entry(path: Path) -> Path:
    """Return what the trainer wrote for one step: LeRobot's step folder, or else the file itself."""
    if path.name == _LEROBOT_MODEL:
        return path.parent
    return path


def _name(path: Path) -> str:
    if path.name == _LEROBOT_MODEL:
        return path.parent.name
    return path.stem


def _words(path: Path) -> set[str]:
    return set(re.findall(r"[a-z]+", _name(path).lower()))


def _step_in_name(path: Path) -> int | None:
    match = _step_match(path)
    if match is None:
        return None
    return int(Decimal(match[1].translate(_SUFFIX_TO_EXPONENT)))


def _step_match(path: Path) -> re.Match[str] | None:
    if _DATED_EXPORT.fullmatch(path.name) and (path.parent / "params").is_dir():
        return None
    for pattern in (*_LABELLED_STEP, _LAST_NUMBER):
        if match := pattern.search(_name(path)):
            return match
    return None


def _has_labelled_step(path: Path) -> bool:
    return any(pattern.search(_name(path)) for pattern in _LABELLED_STEP)


def _has_ambiguous_steps(checkpoints: Iterable[Path]) -> bool:
    """Tell whether several numbers vary, as in ep100_reward_250, so that the last may not be the step."""
    earlier_numbers = set()
    for path in checkpoints:
        name = _name(path)
        if _GROUPED_STEP.search(name):
            return True
        if not _has_labelled_step(path):
            numbers = re.findall(_COUNT, re.sub(r"-v\d+$", "", name))
            earlier_numbers.add(tuple(numbers[:-1]))
    return len(earlier_numbers) > 1


def _is_named_best(path: Path) -> bool:
    return "best" in _words(path)


def _is_final(path: Path) -> bool:
    if _words(path) & {"last", "latest", "final"}:
        return True
    # RL Zoo saves ENV.zip beside the folder ENV when training ends.
    return path.suffix == ".zip" and (path.with_suffix("") / "config.yml").is_file()


def _no_single_match_error(run: Path, which: str, matches: list[Path], checkpoints: list[Path]) -> PolicyEvalError:
    problem = "could be any of" if matches else "matches none of the checkpoints there:"
    names = [path.relative_to(run).as_posix() for path in matches or checkpoints]
    return PolicyEvalError(f"{run}:{which} {problem} {choices(names[-12:])}. Name the file itself.")
