"""This module reads and appends to leaderboard.json.

The file is an array of entries in CORNET's format. Many processes may append to it at once.
"""

from __future__ import annotations

import errno
import json
import os
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_policyeval.base.atomic_write import replacing
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.plan import POLICY

if TYPE_CHECKING:
    from pytest_policyeval.results.summary import EvaluationSummary, RunSummary

DIRECTIONS = ("higher", "lower")
SUCCESS_RATE = "success_rate"
# An append holds the lock for milliseconds, and the system releases the lock of a process that dies.
_LOCK_SECONDS = 60

Entry = dict[str, Any]


@dataclass(frozen=True)
class Score:
    """A score is one number about some of a run's evaluations.

    Attributes:
        name: The metric's name on the leaderboard.
        value: The number, in the metric's own unit.
        better: "higher", "lower", or None if that is not known.
        evaluations: The evaluations that it is about.
        tool: The class that computed it, or None for the success rate.
        interval: The ends of its 95% confidence interval, if it has one.
        details: Any further text that the tool returned.
    """

    name: str
    value: float
    better: str | None
    evaluations: Sequence[EvaluationSummary]
    tool: str | None = None
    interval: tuple[float, float] | None = None
    details: str = ""


class _Contents(NamedTuple):
    text: str
    entries: list[Entry]


def entry_of(score: Score, run: RunSummary, results: Path) -> Entry:
    """Return the leaderboard's entry for a score.

    Args:
        score: The score.
        run: The run that it is about.
        results: The run's results folder.
    """
    # At the top of the module, this would import numpy before any evaluation needs it.
    from pytest_policyeval.reports.headline import heading

    evaluations = sorted(score.evaluations, key=lambda evaluation: evaluation.plan.name)
    hashes = {evaluation.plan.checkpoints[POLICY].sha256 for evaluation in evaluations}
    labels = dict.fromkeys(evaluation.label(POLICY) for evaluation in evaluations)
    meta = {
        "better": score.better,
        "tool": score.tool,
        "run_id": run.run_id,
        "sha256": hashes.pop() if len(hashes) == 1 else None,
        "evaluations": [evaluation.plan.name for evaluation in evaluations],
        "episodes": sum(len(evaluation.policy.rows) for evaluation in evaluations),
        "interval": score.interval,
        "passed": run.passed,
        "verdict": heading(run).words,
        "tested": {evaluation.plan.name: _tested(evaluation) for evaluation in evaluations},
    }
    if score.details:
        meta["eval_details"] = score.details
    return {
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "variant_id": " + ".join(labels),
        "status": "SUCCESS",
        "metric": score.value,
        "output_dir": str(results),
        "primary_metric": score.name,
        "meta": meta,
    }


def _tested(evaluation: EvaluationSummary) -> dict[str, Any]:
    plan, task = evaluation.plan, evaluation.setup.task
    tested: dict[str, Any] = {
        "sha256": plan.checkpoints[POLICY].sha256,
        "source": task.source,
        "model_sha256": task.model_sha256,
        "max_steps": task.max_steps,
        "rules": plan.rules,
        "episodes": len(evaluation.policy.rows),
        "distinct_episodes": evaluation.policy.distinct_episodes,
        "seed": plan.seed,
        "actions": plan.actions,
    }
    # These are left out at their defaults, so that an entry still equals older ones without them.
    if plan.adversary:
        tested["adversary"] = plan.adversary.sha256 or plan.adversary.label
    if plan.seed_offset:
        tested["seed_offset"] = plan.seed_offset
    if plan.clip is not None:
        tested["clip"] = plan.clip
    if plan.allow_infinite:
        tested["allow_infinite"] = True
    if plan.conditions:
        tested["conditions"] = plan.described_conditions()
    return tested


def read_leaderboard(path: Path) -> list[Entry]:
    """Return the entries. This needs no lock, because the file is only ever replaced whole."""
    with _explaining_errors(path, "read"):
        if not path.exists():
            raise PolicyEvalError(
                f"there is no leaderboard at {path}. Write one with pytest --policy-leaderboard=FILE."
            )
        return _read(path).entries


def check_leaderboard(path: Path) -> None:
    """Check that an entry can be appended, before any episode runs."""
    with _explaining_errors(path, "written"):
        target = _writable_target(path)
        _read(path)
        nearest_folder = next(folder for folder in target.parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest_folder).close()
        if target.parent.exists():
            with _locked(target):
                pass


def append_entries(path: Path, entries: Sequence[Entry]) -> None:
    """Append all of the entries or none.

    The text already there is kept as it is, with whatever other programs put in it.

    Args:
        path: The leaderboard. It is created if it does not exist.
        entries: The entries to append.
    """
    if not entries:
        return
    texts = [json.dumps(entry, indent=2, allow_nan=False) for entry in entries]
    added = textwrap.indent(",\n".join(texts), "  ")
    with _explaining_errors(path, "written"):
        target = _writable_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            existing = _read(path)
            head = "["
            if existing.entries:
                head = existing.text.rstrip().removesuffix("]").rstrip() + ","
            with replacing(target, sole_writer=True) as draft:
                draft.write_bytes(f"{head}\n{added}\n]\n".encode())


def _writable_target(path: Path) -> Path:
    """Return the file behind any links, so that a link stays a link and all names share one lock."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target):
        _require_file(path)
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return target


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise PolicyEvalError(f"the leaderboard {path} is not a file. Name one, such as leaderboard.json.")


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        with FileLock(f"{target}.lock", timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise PolicyEvalError(
            f"another process has held {target}.lock for {_LOCK_SECONDS} seconds. End it, or use another leaderboard."
        ) from None


def _read(path: Path) -> _Contents:
    if not path.exists():
        return _Contents("", [])
    _require_file(path)
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        return _Contents(text, _parse(text))
    except UnicodeDecodeError as error:
        fault = f"byte {error.start} is not {error.encoding.upper()} text"
    except json.JSONDecodeError as error:
        fault = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise PolicyEvalError(f"the leaderboard {path} is damaged, and was left as it is: {fault}. Mend it or move it.")


def _parse(text: str) -> list[Entry]:
    if not text.strip():
        return []
    entries = json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    if not isinstance(entries, list):
        raise ValueError("it is not a JSON array of entries")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is not a JSON object")
    if entries and not any("variant_id" in entry or "metric" in entry for entry in entries):
        raise ValueError("no entry has a variant_id or a metric")
    return entries


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Catch a bad merge that ran two entries together, of which json would keep only the second."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"one object has the key {repeated!r} twice")
    return members


@contextmanager
def _explaining_errors(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PolicyEvalError(f"the leaderboard {path} cannot be {action}: {error.strerror or error}.") from None
