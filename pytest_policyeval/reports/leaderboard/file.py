"""leaderboard.json: an array of entries in CORNET's form, to which many processes may append at once."""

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
from typing import TYPE_CHECKING, Any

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
    """One number about some of a run's evaluations."""

    name: str
    value: float
    better: str | None
    evaluations: Sequence[EvaluationSummary]
    # The class that computed it. None for the success rate.
    tool: str | None = None
    interval: tuple[float, float] | None = None
    details: str = ""


def entry_of(score: Score, run: RunSummary, results: Path) -> Entry:
    # Not at the top, where it would import numpy before any evaluation needs it.
    from pytest_policyeval.reports.headline import heading

    evaluations = sorted(score.evaluations, key=lambda each: each.plan.name)
    hashes = {each.plan.checkpoints[POLICY].sha256 for each in evaluations}
    meta = {
        "better": score.better,
        "tool": score.tool,
        "run_id": run.run_id,
        "sha256": hashes.pop() if len(hashes) == 1 else None,
        "evaluations": [each.plan.name for each in evaluations],
        "episodes": sum(len(each.policy.rows) for each in evaluations),
        "interval": score.interval,
        "passed": run.passed,
        "verdict": heading(run).words,
        "tested": {each.plan.name: _tested(each) for each in evaluations},
    }
    return {
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "variant_id": " + ".join(dict.fromkeys(each.label(POLICY) for each in evaluations)),
        "status": "SUCCESS",
        "metric": score.value,
        "output_dir": str(results),
        "primary_metric": score.name,
        "meta": meta | ({"eval_details": score.details} if score.details else {}),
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
    # These are left out at their defaults, so that an entry still equals those that do not know them.
    if plan.adversary:
        tested["adversary"] = plan.adversary.sha256 or plan.adversary.label
    if plan.seed_offset:
        tested["seed_offset"] = plan.seed_offset
    if plan.clip is not None:
        tested["clip"] = plan.clip
    if plan.allow_infinite:
        tested["allow_infinite"] = True
    return tested


def read_leaderboard(path: Path) -> list[Entry]:
    """Needs no lock, because the file is only ever replaced whole."""
    with _errors(path, "read"):
        if not path.exists():
            raise PolicyEvalError(
                f"there is no leaderboard at {path}. Write one with pytest --policy-leaderboard=FILE."
            )
        return _read(path)[1]


def check_leaderboard(path: Path) -> None:
    """Find out now, not after the episodes, if an entry could not be appended."""
    with _errors(path, "written"):
        target = _writable(path)
        _read(path)
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()
        if target.parent.exists():
            with _locked(target):
                pass


def append_entries(path: Path, entries: Sequence[Entry]) -> None:
    """Add all of the entries or none. The text already there is kept as it is, with whatever others put in it."""
    if not entries:
        return
    added = ",\n".join(textwrap.indent(json.dumps(entry, indent=2, allow_nan=False), "  ") for entry in entries)
    with _errors(path, "written"):
        target = _writable(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            text, present = _read(path)
            head = text.rstrip().removesuffix("]").rstrip() + "," if present else "["
            with replacing(target, sole_writer=True) as draft:
                draft.write_bytes(f"{head}\n{added}\n]\n".encode())


def _writable(path: Path) -> Path:
    """The file behind any links, so that a link stays a link and every name of the file shares one lock."""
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


def _read(path: Path) -> tuple[str, list[Entry]]:
    if not path.exists():
        return "", []
    _require_file(path)
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        return text, _entries(text)
    except UnicodeDecodeError as error:
        fault = f"byte {error.start} is not {error.encoding.upper()} text"
    except json.JSONDecodeError as error:
        fault = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise PolicyEvalError(f"the leaderboard {path} is damaged, and was left as it is: {fault}. Mend it or move it.")


def _entries(text: str) -> list[Entry]:
    entries = json.loads(text, object_pairs_hook=_without_repeats) if text.strip() else []
    if not isinstance(entries, list):
        raise ValueError("it is not a JSON array of entries")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is not a JSON object")
    if entries and not any("variant_id" in entry or "metric" in entry for entry in entries):
        raise ValueError("no entry has a variant_id or a metric")
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bad merge runs two entries together, and json would keep only the second."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"one object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return members


@contextmanager
def _errors(path: Path, done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PolicyEvalError(f"the leaderboard {path} cannot be {done}: {error.strerror or error}.") from None
