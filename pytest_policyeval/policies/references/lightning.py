"""Reading what Lightning's checkpoints record of their run, without running their pickles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.policies.files.archives import open_archive
from pytest_policyeval.policies.files.safe_pickle import read_pickle_safely

# The saved state of one ModelCheckpoint callback.
CheckpointRanking = dict[str, Any]


@dataclass(frozen=True)
class TrainerState:
    """What one Lightning checkpoint records of its run."""

    step: int
    # Only callbacks that monitor a metric are listed. Any other calls its newest file the best.
    rankings: list[CheckpointRanking]


def several_runs_error(run: Path) -> PolicyEvalError:
    """Return the error for a folder that mixes the checkpoints of several runs."""
    return PolicyEvalError(f"{run} holds the checkpoints of several runs. Name the folder of one, or the file.")


def read_trainer_states(run: Path, checkpoints: list[Path]) -> dict[Path, TrainerState]:
    """Return the state in each `.ckpt` file. The result is empty for the folder of another trainer."""
    states = {}
    unreadable = []
    for path in checkpoints:
        if path.suffix != ".ckpt":
            continue
        state = _read_trainer_state(path)
        if state is None:
            unreadable.append(path.relative_to(run).as_posix())
        else:
            states[path] = state
    if states and unreadable:
        raise PolicyEvalError(
            f"{choices(unreadable)} in {run} may be the newest checkpoint, but is damaged, still being written "
            "or not Lightning's. Move it away, or name the file to evaluate."
        )
    return states


def newest_rankings(run: Path, states: dict[Path, TrainerState]) -> list[CheckpointRanking]:
    """Return the rankings in the newest checkpoint, since each knows only the best up to its own step.

    Raises:
        PolicyEvalError: If the rankings show that the checkpoints are from several runs.
    """
    checkpoints = list(states)

    def recency(path: Path) -> tuple[int, int]:
        # Of two files from one step, the one that another callback wrote first lacks the new best.
        times_best = sum(path in recorded_best(ranking, checkpoints) for ranking in states[path].rankings)
        return states[path].step, times_best

    ranked = [path for path in checkpoints if states[path].rankings]
    newest = states[max(ranked, key=recency, default=checkpoints[0])].rankings
    still_ranked = {name for ranking in newest for name in ranking["best_k_models"]}
    # Within one run, an earlier best is either still ranked or deleted.
    for state in states.values():
        for ranking in state.rankings:
            if ranking["best_model_path"] not in still_ranked and recorded_best(ranking, checkpoints):
                raise several_runs_error(run)
    return newest


def recorded_best(ranking: CheckpointRanking, checkpoints: list[Path]) -> list[Path]:
    """Return the checkpoints that match a ranking's best path."""
    # That path is the training machine's, so only the part below the callback's folder is compared.
    tail = ranking["best_model_path"].removeprefix(ranking["dirpath"])
    tail = tail.replace("\\", "/").lstrip("/")
    return [path for path in checkpoints if path.as_posix().endswith(f"/{tail}")]


def _read_trainer_state(path: Path) -> TrainerState | None:
    """Return None for anything but a readable Lightning checkpoint."""
    try:
        with open_archive(path) as archive:
            (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
            contents = read_pickle_safely(archive.read(name))
        if "pytorch-lightning_version" not in contents:
            return None
        callbacks = [state for state in contents.get("callbacks", {}).values() if isinstance(state, dict)]
        rankings = [state for state in callbacks if state.get("monitor") and state.get("best_model_path")]
        return TrainerState(int(contents["global_step"]), rankings)
    except Exception:
        # A damaged pickle can raise nearly anything.
        return None
