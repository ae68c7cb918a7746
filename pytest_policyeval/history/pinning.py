"""Copies a case from a results folder into a cases file."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock, Timeout

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.formatting import episode_list
from pytest_policyeval.reports.offered_cases import MAX_OFFERED_FAILURES
from pytest_policyeval.reports.write import REPORT
from pytest_policyeval.schema.cases.case import PinnedCase, unused_name
from pytest_policyeval.schema.cases.file import VERSION, as_json, cases_in, read_document

_LOCK_SECONDS = 60


class _Failure(msgspec.Struct):
    episode: int
    pin: dict[str, Any]


class _Found(msgspec.Struct):
    name: str
    pin: dict[str, Any] | None


class _Search(msgspec.Struct):
    cases: list[_Found]


class _Evaluation(msgspec.Struct):
    name: str
    # None in the report of `policyeval compare`, or of a release that could not pin.
    failures: list[_Failure] | None = None
    searches: list[_Search] = []


class _Report(msgspec.Struct):
    evaluations: list[_Evaluation]


class Pinned(NamedTuple):
    """A case as its file has it, and whether it is new there."""

    case: PinnedCase
    is_new: bool


def offered_case(results: Path, evaluation: str | None, episode: int | None, name: str | None) -> PinnedCase:
    """Return the case that a run stored for one of its failed episodes, or under a name."""
    path = results / REPORT if results.is_dir() else results
    evaluations = _evaluations(path, evaluation)
    if episode is not None:
        entry = _of_episode(evaluations, episode)
    else:
        entry = _of_name(evaluations, str(name))
    (case,) = cases_in([entry], path)
    return case


def _evaluations(path: Path, name: str | None) -> list[_Evaluation]:
    try:
        evaluations = msgspec.convert(json.loads(path.read_bytes()), _Report).evaluations
    except FileNotFoundError:
        raise PolicyEvalError(f"there is no {path}. Name the results folder of a run that has finished.") from None
    except (ValueError, RecursionError) as error:
        raise PolicyEvalError(f"{path} is not a report of policyeval's: {error}.") from None
    if any(each.failures is None for each in evaluations):
        raise PolicyEvalError(
            f"{path} is from policyeval compare, or from a release that stored nothing to pin. "
            "Name the folder of the run itself, or run the evaluation again."
        )
    named = [each for each in evaluations if name in (None, each.name)]
    if not named:
        raise PolicyEvalError(f"{path} has no evaluation {name!r}. It has {_names(evaluations)}.")
    return named


def _names(evaluations: list[_Evaluation]) -> str:
    return choices(each.name for each in evaluations)


def _of_episode(evaluations: list[_Evaluation], number: int) -> dict[str, Any]:
    if len(evaluations) > 1:
        raise PolicyEvalError(f"the run has several evaluations. Choose with --evaluation from {_names(evaluations)}.")
    (evaluation,) = evaluations
    failures = {each.episode: each.pin for each in evaluation.failures or ()}
    if number in failures:
        return failures[number]
    stored = "None failed"
    if failures:
        stored = f"It stored {episode_list(list(failures))}"
    raise PolicyEvalError(
        f"episode {number} is not among the failures of {evaluation.name} that the run stored, which are at most the "
        f"worst {MAX_OFFERED_FAILURES:,}. {stored}. What a search found is pinned with --case."
    )


def _of_name(evaluations: list[_Evaluation], name: str) -> dict[str, Any]:
    found = {each.name: [case for search in each.searches for case in search.cases] for each in evaluations}
    owners = [owner for owner, cases in found.items() if any(case.name == name for case in cases)]
    if not owners:
        names = dict.fromkeys(case.name for cases in found.values() for case in cases)
        raise PolicyEvalError(f"no search of the run found a case {name!r}. Its cases are: {choices(names)}.")
    if len(owners) > 1:
        raise PolicyEvalError(
            f"several evaluations have a case {name}. Choose with --evaluation from {choices(owners)}."
        )
    entry = next(case.pin for case in found[owners[0]] if case.name == name)
    if entry is None:
        raise PolicyEvalError(
            f"the case {name} does not repeat from its seeds, so as a gate it could pass by luck. Seed the "
            "task and the policy, and search again."
        )
    return entry


def pin(case: PinnedCase, path: Path) -> Pinned:
    """Add a case to a cases file, unless that has its episodes already. The file changes whole or not at all."""
    # A link stays a link, and all names of the file share one lock.
    target = Path(os.path.realpath(path))
    with _locked(target):
        document: dict[str, Any] = {"cases_version": VERSION, "cases": []}
        if target.exists():
            document = read_document(path)
        cases = cases_in(document["cases"], path)
        for known in cases:
            # One whose start has moved since is another episode.
            if known.has_episodes_of(case) and not known.moved(case.start):
                return Pinned(known, is_new=False)
        case = replace(case, name=unused_name(case.name, [known.name for known in cases]))
        document["cases"].append(as_json(case))
        # This refuses one case too many.
        cases_in(document["cases"], path)
        _write(document, target)
    return Pinned(case, is_new=True)


def _write(document: dict[str, Any], target: Path) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, sole_writer=True) as draft:
            draft.write_bytes(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise PolicyEvalError(f"{target} could not be written, and is as it was: {error.strerror}.") from None


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    # Beside the file, a lock would be litter in the user's repository.
    token = hashlib.sha256(os.fsencode(target)).hexdigest()[:32]
    try:
        with FileLock(Path(tempfile.gettempdir(), f"policyeval-{token}.lock"), timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise PolicyEvalError(
            f"another policyeval pin has held {target} for {_LOCK_SECONDS} seconds. End it."
        ) from None
