"""What Lightning's checkpoints record of their run, read without running their pickles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.archives import open_archive
from pytest_policyeval.policies.files.safe_pickle import read_pickle_safely


@dataclass(frozen=True)
class Progress:
    """What a Lightning checkpoint says of its run."""

    step: int
    # The state of each ModelCheckpoint that follows a metric. One that follows none calls its newest file the best.
    rankings: list[dict[str, Any]]


def refuse_several(run: Path, several: bool) -> None:
    if several:
        raise PolicyEvalError(f"{run} holds the checkpoints of several runs. Name the folder of one, or the file.")


def lightning_progress(run: Path, found: list[Path]) -> dict[Path, Progress]:
    """Empty for the folder of another trainer."""
    read = {path: _progress(path) for path in found if path.suffix == ".ckpt"}
    progress = {path: state for path, state in read.items() if state is not None}
    if progress and (unread := [path.relative_to(run).as_posix() for path in read if path not in progress]):
        raise PolicyEvalError(
            f"{choices(unread)} in {run} may be the newest checkpoint, but is damaged, still being written or not "
            "Lightning's. Move it away, or name the file to evaluate."
        )
    return progress


def newest_rankings(run: Path, progress: dict[Path, Progress]) -> list[dict[str, Any]]:
    """Each checkpoint knows only the best up to its own step."""
    found = list(progress)

    def recency(path: Path) -> tuple[int, int]:
        # Of two files from one step, the one that another callback wrote first has not yet heard of a new best.
        return progress[path].step, sum(path in recorded_best(ranking, found) for ranking in progress[path].rankings)

    newest = progress[max((path for path in found if progress[path].rankings), key=recency, default=found[0])].rankings
    kept = {name for ranking in newest for name in ranking["best_k_models"]}
    # Within one run, an earlier best is either still ranked or deleted.
    earlier = [ranking for state in progress.values() for ranking in state.rankings]
    refuse_several(run, any(old["best_model_path"] not in kept and recorded_best(old, found) for old in earlier))
    return newest


def recorded_best(ranking: dict[str, Any], found: list[Path]) -> list[Path]:
    """The path is that of the training machine, so only the part below the callback's folder is compared."""
    tail = ranking["best_model_path"].removeprefix(ranking["dirpath"]).replace("\\", "/").lstrip("/")
    return [path for path in found if path.as_posix().endswith(f"/{tail}")]


def _progress(path: Path) -> Progress | None:
    """None for anything but a readable Lightning checkpoint."""
    try:
        with open_archive(path) as archive:
            (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
            contents = read_pickle_safely(archive.read(name))
        if "pytorch-lightning_version" not in contents:
            return None
        states = [state for state in contents.get("callbacks", {}).values() if isinstance(state, dict)]
        rankings = [state for state in states if state.get("monitor") and state.get("best_model_path")]
        return Progress(int(contents["global_step"]), rankings)
    except Exception:
        # A damaged pickle can raise nearly anything.
        return None
