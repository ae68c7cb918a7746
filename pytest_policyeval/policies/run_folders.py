"""`RUN:best` and `RUN:latest`: choosing among the checkpoints that a trainer left in its folder."""

import re
from pathlib import Path

from ..records.errors import PolicyEvalError, choices

_SUFFIXES = (".pt", ".pth", ".ckpt", ".zip", ".safetensors", ".onnx", ".pt2")
_LEROBOT = "pretrained_model"
_DEPTH = 4
# Tried in order: Lightning, Stable-Baselines3's callback, then the last number, as in rsl_rl's model_150.pt.
_STEP = tuple(map(re.compile, (r"step[=_-]?(\d+)", r"(\d+)_steps", r"(?<![\d.])(?<!-v)(\d+)(?:-v\d+)?$")))


def pick_from_run(run: Path, which: str) -> Path:
    """File times are never used: a copy or a download changes them."""
    found = _checkpoints(run)
    if which == "best":
        return _only(run, which, [path for path in found if "best" in _words(path)], found)
    final = [path for path in found if _words(path) & {"last", "latest", "final"} or _is_zoo_final(path)]
    if final:
        return _only(run, which, final, found)
    steps = {path: step for path in found if "best" not in _words(path) and (step := _step(path)) is not None}
    if len({path.parents[1 if path.name == _LEROBOT else 0] for path in steps}) > 1:
        raise PolicyEvalError(f"{run} holds the checkpoints of several runs. Name the folder of one before :latest.")
    last = max(steps.values(), default=None)
    return _only(run, which, [path for path, step in steps.items() if step == last], found)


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


def _name(path: Path) -> str:
    return path.parent.name if path.name == _LEROBOT else path.stem


def _words(path: Path) -> set[str]:
    return set(re.findall(r"[a-z]+", _name(path).lower()))


def _step(path: Path) -> int | None:
    return next((int(match[1]) for pattern in _STEP if (match := pattern.search(_name(path)))), None)


def _is_zoo_final(path: Path) -> bool:
    """RL Zoo saves ENV.zip beside the folder ENV when training ends."""
    return path.suffix == ".zip" and (path.with_suffix("") / "config.yml").is_file()


def _only(run: Path, which: str, matches: list[Path], found: list[Path]) -> Path:
    if len(matches) == 1:
        return matches[0]
    names = [path.relative_to(run).as_posix() for path in (matches or found)]
    problem = "could be any of" if matches else "matches none of the checkpoints there:"
    raise PolicyEvalError(f"{run}:{which} {problem} {choices(names[-12:])}. Name the file itself.")
