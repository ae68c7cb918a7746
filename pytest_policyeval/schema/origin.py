"""When, and from which code, a run was made."""

import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import is_number

MAX_TAGS = 100
_GIT_SECONDS = 10


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Origin:
    """What tells a run from others in a history.

    Attributes:
        time: When it started, in UTC and ISO 8601. The first release did not store it.
        tags: The user's own, by key.
        commit: The git commit that was checked out, if there was one.
        dirty: Whether tracked files differed from that commit, if that is known.
    """

    time: str | None = field(default_factory=_now)
    tags: Mapping[str, str] = field(default_factory=dict)
    commit: str | None = None
    dirty: bool | None = None

    @classmethod
    def of(cls, folder: Path, tags: Mapping[str, str]) -> "Origin":
        """Return the origin of a run that starts now, in the project that holds this folder."""
        commit = _git(folder, "rev-parse", "--verify", "HEAD")
        if commit is None:
            return cls(tags=tags)
        changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
        return cls(tags=tags, commit=commit, dirty=None if changes is None else bool(changes))


def _git(folder: Path, *arguments: str) -> str | None:
    """Return what git prints, or None if there is no git or no repository."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def typed_tags(texts: Iterable[str], flag: str) -> dict[str, str]:
    """Split each KEY=VALUE that was typed after a flag."""
    tags: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key and value):
            raise PolicyEvalError(
                f"{flag} takes KEY=VALUE, as in {flag}=step=5000, not {text!r}. If a variable should have filled it, "
                "that is not set."
            )
        if tags.setdefault(key, value) != value:
            raise PolicyEvalError(f"{flag} gives {key} two values, {tags[key]} and {value}. Give it one.")
    return checked_tags(tags, flag)


def checked_tags(given: object, name: str) -> dict[str, str]:
    """Return tags whose values are text. Numbers become text."""
    if not isinstance(given, Mapping):
        raise PolicyEvalError(f'{name} must be a dict, as in {{"step": 5000}}, not {given!r}.')
    if len(given) > MAX_TAGS:
        raise PolicyEvalError(f"{name} has {len(given):,} tags, and the most is {MAX_TAGS}.")
    for key, value in given.items():
        # policyeval report --by takes keys between commas.
        if not isinstance(key, str) or not key or key != key.strip() or "," in key:
            raise PolicyEvalError(f"a tag's key must be text with no comma and no space at its ends, not {key!r}.")
        if not (isinstance(value, str) or is_number(value)):
            raise PolicyEvalError(f"the tag {key} must be text or a number, not {value!r}.")
    return {key: str(value) for key, value in given.items()}
