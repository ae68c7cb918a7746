"""Lists the checkpoints that a run folder or a pattern names, for a selection or a bisection."""

import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError, error_context, some_choices
from pytest_policyeval.policies.known_formats import CHECKPOINT_SUFFIXES

from .checkpoint import Checkpoint, parse_checkpoint
from .resolve import STAMP_SUFFIX, AgreeOnValue
from .run_folders import RunCheckpoint, checkpoints_below, in_training_order, refuse_several_runs

MAX_CANDIDATES = 1_000
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".incomplete", ".crdownload")


class Candidates(NamedTuple):
    """Checkpoints in the order of training. Each has the options that were given for them all."""

    checkpoints: list[Checkpoint]
    steps: list[int | None]
    # The references of those that have no place in that order.
    left_out: list[str]


def find_candidates(given: object, base: Path, agree: AgreeOnValue, *, need_order: bool) -> Candidates:
    """Return the checkpoints of a run folder or a pattern.

    Args:
        given: The folder or the pattern, as on the command line, as a path or in a `Checkpoint`.
        base: The folder that relative paths start from.
        agree: Makes all workers take the same list, while training may still add to it.
        need_order: Whether each must have its place in one training run.
    """
    template = parse_checkpoint(given, base) if isinstance(given, str) else given
    if not isinstance(template, Checkpoint):
        template = Checkpoint(template)
    if not isinstance(template.reference, str | os.PathLike):
        raise PolicyEvalError(f"the checkpoints to choose from must be a run folder or a pattern, not {given!r}.")
    run = os.path.expanduser(template.reference)
    with error_context(f"the checkpoints of {run} could not be listed"):
        found = _matching(run, base)
    left_out = []
    if need_order:
        left_out = [each for each in found if each.is_best and each.step is None]
        found = [each for each in found if each not in left_out]
        _refuse_unordered(run, found)
        _refuse_mixed_names(run, found)
    if not 2 <= len(found) <= MAX_CANDIDATES:
        raise PolicyEvalError(
            f"{run} has {len(found):,} checkpoints to choose from, and must have from 2 to {MAX_CANDIDATES:,}. Name a "
            "trainer's folder, or a pattern in quotes, such as 'run/model_*.pt'."
        )

    def reference(each: RunCheckpoint) -> str:
        if os.path.isabs(run):
            return str(each.path)
        return os.path.relpath(each.path, base)

    references = [reference(each) for each in found]
    steps = [each.step for each in found]
    unplaced = [reference(each) for each in left_out]
    agreed = agree(f"the checkpoints to choose from in {run}", json.dumps([references, steps, unplaced]))
    references, steps, unplaced = json.loads(agreed)
    return Candidates([replace(template, reference=each) for each in references], steps, unplaced)


def _matching(run: str, base: Path) -> list[RunCheckpoint]:
    names = [run]
    if not (base / run).exists():
        names = glob.glob(run, root_dir=base, recursive=True)
    # A pattern that spells its suffix may name files of any format. One that does not would also match configs and
    # logs, so only the known suffixes count there.
    spells_suffix = bool(Path(run).suffix) and not glob.has_magic(Path(run).suffix)
    _refuse_unfinished(map(Path, names))
    paths = []
    for path in (base / name for name in names):
        if path.is_dir():
            below = checkpoints_below(path)
            paths += below
            for folder in {each.parent for each in below if each != path}:
                _refuse_unfinished(folder.iterdir())
        elif path.suffix in CHECKPOINT_SUFFIXES or (spells_suffix and not path.name.endswith(STAMP_SUFFIX)):
            paths.append(path)
    if not paths:
        return []
    return in_training_order(paths)


def _refuse_unfinished(paths: Iterable[Path]) -> None:
    for path in sorted(paths):
        if path.suffix in _UNFINISHED and Path(path.stem).suffix in CHECKPOINT_SUFFIXES:
            raise PolicyEvalError(
                f"{path.name} is half written. Wait for it, remove it, or name the others with a pattern in quotes, "
                f"such as '*{Path(path.stem).suffix}'."
            )


def _refuse_mixed_names(run: str, found: list[RunCheckpoint]) -> None:
    """Raise unless the steps in the names rise, and their prefixes differ only in numbers that never fall."""
    named = [each for each in found if each.prefix is not None and not each.is_final]
    for earlier, later in pairwise(named):
        words_differ = _prefix_words(earlier) != _prefix_words(later)
        numbers_fall = _prefix_numbers(earlier) > _prefix_numbers(later)
        if earlier.step == later.step or words_differ or numbers_fall:
            raise PolicyEvalError(
                f"a bisection needs one run in the order of training, and the names in {run} do not show that "
                f"{earlier.path.name} came before {later.path.name}. Name one run's checkpoints with a pattern, or "
                "name them alike, as in model_step500.pt."
            )


def _prefix_words(checkpoint: RunCheckpoint) -> str:
    return re.sub(r"[\d.]+", "", checkpoint.prefix or "")


def _prefix_numbers(checkpoint: RunCheckpoint) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", checkpoint.prefix or "")]


def _refuse_unordered(run: str, found: list[RunCheckpoint]) -> None:
    refuse_several_runs(Path(run), found)
    unplaced = [each for each in found if each.step is None]
    if len(unplaced) == 1 and unplaced[0].is_final:
        return
    if unplaced:
        raise PolicyEvalError(
            f"a bisection needs the order of training, and the steps of "
            f"{some_choices([each.path.name for each in unplaced])} in {run} cannot be told from their names. Name "
            "the checkpoints with a pattern that leaves those out, or give each its step, as in model_step500.pt."
        )
