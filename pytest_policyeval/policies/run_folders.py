"""`RUN:best` and `RUN:latest`: choosing among the checkpoints that a trainer left in its folder."""

import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..records.errors import PolicyEvalError, choices

_SUFFIXES = (".pt", ".pth", ".ckpt", ".zip", ".safetensors", ".onnx", ".pt2")
_LEROBOT = "pretrained_model"
_DEPTH = 4
# Tried in order: Lightning, Stable-Baselines3's callback, then the last number, as in rsl_rl's model_150.pt.
_STEP = tuple(map(re.compile, (r"step[=_-]?(\d+)", r"(\d+)_steps", r"(?<![\d.])(?<!-v)(\d+)(?:-v\d+)?$")))


@dataclass(frozen=True)
class _Progress:
    """What a Lightning checkpoint says of its run."""

    step: int
    # The state of each ModelCheckpoint that follows a metric. One that follows none calls its newest file the best.
    rankings: list[dict[str, Any]]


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
    progress = _lightning(run, found)
    if not any(state.rankings for state in progress.values()):
        if progress and not named:
            raise PolicyEvalError(
                f"the checkpoints in {run} record no best one: Lightning's ModelCheckpoint needs a monitor for that, "
                "and save_weights_only off. Use :latest, or name the file itself."
            )
        return named
    rankings = _newest_rankings(run, progress)
    for ranking in rankings:
        if not _recorded_best(ranking, found):
            raise PolicyEvalError(
                f"the best checkpoint by {ranking['monitor']} was {ranking['best_model_path']}, which is not in {run}. "
                "Copy it there, or name another file."
            )
    return sorted({path for ranking in rankings for path in _recorded_best(ranking, found)})


def _latest(run: Path, found: list[Path]) -> list[Path]:
    _refuse_several(run, len({path.parents[1] for path in found if path.name == _LEROBOT}) > 1)
    final = [path for path in found if _words(path) & {"last", "latest", "final"} or _is_zoo_final(path)]
    if len(final) <= 1 and (progress := _lightning(run, found)):
        # Lightning's names need not hold the step, and its last.ckpt can be older than another callback's file.
        _newest_rankings(run, progress)
        steps = {path: state.step for path, state in progress.items()}
    elif final:
        return final
    else:
        steps = {path: step for path in found if "best" not in _words(path) and (step := _step(path)) is not None}
    _refuse_several(run, len({path.parents[1 if path.name == _LEROBOT else 0] for path in steps}) > 1)
    last = max(steps.values(), default=None)
    newest = [path for path, step in steps.items() if step == last]
    return [path for path in newest if path in final] or newest


def _refuse_several(run: Path, several: bool) -> None:
    if several:
        raise PolicyEvalError(f"{run} holds the checkpoints of several runs. Name the folder of one, or the file.")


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


def _is_zoo_final(path: Path) -> bool:
    """RL Zoo saves ENV.zip beside the folder ENV when training ends."""
    return path.suffix == ".zip" and (path.with_suffix("") / "config.yml").is_file()


def _only(run: Path, which: str, matches: list[Path], found: list[Path]) -> Path:
    if len(matches) == 1:
        return matches[0]
    names = [path.relative_to(run).as_posix() for path in (matches or found)]
    problem = "could be any of" if matches else "matches none of the checkpoints there:"
    raise PolicyEvalError(f"{run}:{which} {problem} {choices(names[-12:])}. Name the file itself.")


def _lightning(run: Path, found: list[Path]) -> dict[Path, _Progress]:
    """Empty for the folder of another trainer."""
    read = {path: _progress(path) for path in found if path.suffix == ".ckpt"}
    progress = {path: state for path, state in read.items() if state is not None}
    if progress and (unread := [path.relative_to(run).as_posix() for path in read if path not in progress]):
        raise PolicyEvalError(
            f"{choices(unread)} in {run} may be the newest checkpoint, but is damaged, still being written or not "
            "Lightning's. Move it away, or name the file to evaluate."
        )
    return progress


def _newest_rankings(run: Path, progress: dict[Path, _Progress]) -> list[dict[str, Any]]:
    """Each checkpoint knows only the best up to its own step."""
    found = list(progress)

    def recency(path: Path) -> tuple[int, int]:
        # Of two files from one step, the one that another callback wrote first has not yet heard of a new best.
        return progress[path].step, sum(path in _recorded_best(ranking, found) for ranking in progress[path].rankings)

    newest = progress[max((path for path in found if progress[path].rankings), key=recency, default=found[0])].rankings
    kept = {name for ranking in newest for name in ranking["best_k_models"]}
    # Within one run, an earlier best is either still ranked or deleted.
    earlier = [ranking for state in progress.values() for ranking in state.rankings]
    _refuse_several(run, any(old["best_model_path"] not in kept and _recorded_best(old, found) for old in earlier))
    return newest


def _recorded_best(ranking: dict[str, Any], found: list[Path]) -> list[Path]:
    """The path is that of the training machine, so only the part below the callback's folder is compared."""
    tail = ranking["best_model_path"].removeprefix(ranking["dirpath"]).replace("\\", "/").lstrip("/")
    return [path for path in found if path.as_posix().endswith(f"/{tail}")]


def _progress(path: Path) -> _Progress | None:
    """None for anything but a readable Lightning checkpoint."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
            with archive.open(name) as file:
                contents = _PlainValues(file).load()
        if "pytorch-lightning_version" not in contents:
            return None
        states = [state for state in contents.get("callbacks", {}).values() if isinstance(state, dict)]
        rankings = [state for state in states if state.get("monitor") and state.get("best_model_path")]
        return _Progress(int(contents["global_step"]), rankings)
    except Exception:
        # A damaged pickle can raise nearly anything.
        return None


class _PlainValues(pickle.Unpickler):
    """Reads numbers, text, lists and dicts. It imports nothing: every class and function becomes `_Inert`."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, pid: Any) -> None:
        return None


class _Inert:
    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore
