"""`RUN:best` and `RUN:latest`: choosing among the checkpoints that a trainer left in its folder."""

import re
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError, choices

from .lightning import lightning_progress, newest_rankings, recorded_best, refuse_several

_SUFFIXES = (".pt", ".pth", ".ckpt", ".zip", ".safetensors", ".onnx", ".pt2")
_LEROBOT = "pretrained_model"
_DEPTH = 4
# Tried in order: Lightning, Stable-Baselines3's callback, then the last number, as in rsl_rl's model_150.pt.
_STEP = tuple(map(re.compile, (r"step[=_-]?(\d+)", r"(\d+)_steps", r"(?<![\d.])(?<!-v)(\d+)(?:-v\d+)?$")))


def pick_from_run(run: Path, which: str) -> Path:
    """File times are never used: a copy or a download changes them."""
    found = _checkpoints(run)
    chosen = _only(run, which, _best(run, found) if which == "best" else _latest(run, found), found)
    # A link such as `last` moves while training goes on, and does not say which step was evaluated.
    return next((path for path in found if path.resolve() == chosen.resolve() and not _is_link(path)), chosen)


def _best(run: Path, found: list[Path]) -> list[Path]:
    named = [path for path in found if "best" in _words(path)]
    if len(named) == 1:
        return named
    progress = lightning_progress(run, found)
    if not any(state.rankings for state in progress.values()):
        if progress and not named:
            raise PolicyEvalError(
                f"the checkpoints in {run} record no best one: Lightning's ModelCheckpoint needs a monitor for that, "
                "and save_weights_only off. Use :latest, or name the file itself."
            )
        return named
    rankings = newest_rankings(run, progress)
    for ranking in rankings:
        if not recorded_best(ranking, found):
            raise PolicyEvalError(
                f"the best checkpoint by {ranking['monitor']} was {ranking['best_model_path']}, which is not in {run}. "
                "Copy it there, or name another file."
            )
    return sorted({path for ranking in rankings for path in recorded_best(ranking, found)})


def _latest(run: Path, found: list[Path]) -> list[Path]:
    refuse_several(run, len({path.parents[1] for path in found if path.name == _LEROBOT}) > 1)
    final = [path for path in found if _words(path) & {"last", "latest", "final"} or _is_zoo_final(path)]
    progress = lightning_progress(run, found) if len(final) <= 1 else {}
    if progress:
        # Lightning's names need not hold the step, and its last.ckpt can be older than another callback's file.
        newest_rankings(run, progress)
        steps = {path: state.step for path, state in progress.items()}
    elif final:
        return final
    else:
        steps = {path: step for path in found if "best" not in _words(path) and (step := _step(path)) is not None}
    refuse_several(run, len({path.parents[1 if path.name == _LEROBOT else 0] for path in steps}) > 1)
    if not progress and _ambiguous(list(steps)):
        return list(steps)
    last = max(steps.values(), default=None)
    newest = [path for path, step in steps.items() if step == last]
    return [path for path in newest if path in final] or newest


def _checkpoints(folder: Path, depth: int = _DEPTH) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in (f"{_LEROBOT}_ema", "training_state"):
            continue
        if path.name == _LEROBOT or (path.is_file() and path.suffix in _SUFFIXES):
            found.append(path)
        elif path.is_dir() and depth > 1:
            found += _checkpoints(path, depth - 1)
    return found


def _is_link(path: Path) -> bool:
    return path.is_symlink() or path.parent.is_symlink()


def _name(path: Path) -> str:
    return path.parent.name if path.name == _LEROBOT else path.stem


def _words(path: Path) -> set[str]:
    return set(re.findall(r"[a-z]+", _name(path).lower()))


def _step(path: Path) -> int | None:
    return next((int(match[1]) for pattern in _STEP if (match := pattern.search(_name(path)))), None)


def _ambiguous(paths: list[Path]) -> bool:
    """Names such as ep100_reward_250, in which the last number need not be the step."""
    guessed = [_name(path) for path in paths if not any(pattern.search(_name(path)) for pattern in _STEP[:-1])]
    return len({tuple(re.findall(r"\d+", re.sub(r"-v\d+$", "", name))[:-1]) for name in guessed}) > 1


def _is_zoo_final(path: Path) -> bool:
    """RL Zoo saves ENV.zip beside the folder ENV when training ends."""
    return path.suffix == ".zip" and (path.with_suffix("") / "config.yml").is_file()


def _only(run: Path, which: str, matches: list[Path], found: list[Path]) -> Path:
    if len(matches) == 1:
        return matches[0]
    names = [path.relative_to(run).as_posix() for path in (matches or found)]
    problem = "could be any of" if matches else "matches none of the checkpoints there:"
    raise PolicyEvalError(f"{run}:{which} {problem} {choices(names[-12:])}. Name the file itself.")
