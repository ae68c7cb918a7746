"""A reference to a policy, with the options for loading it."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_STEPS, whole_number
from pytest_policyeval.policies.holder import PolicyHolder

_OPTIONS = ("weights", "load", "normalize", "chunk")


@dataclass(frozen=True)
class Checkpoint(PolicyHolder):
    """A policy and how to load it. On the command line: `run.ckpt,weights=ema,chunk=8`.

    Args:
        reference: A file, a folder, `RUN:best`, `RUN:latest`, `module:attribute`, `ws://host:port`,
            `noop`, `random`, or the policy itself.
        weights: `"raw"`, or `"ema"` for the averaged weights.
        load: A function `load(file) -> policy`, or its `module:attribute`. It replaces the marker's.
        normalize: `"auto"` to find the observation statistics saved beside the file, their path, or
            `"none"` if there are none.
        chunk: How many steps to run of each `(batch, horizon, dim)` result of the policy.
    """

    reference: Any
    _: KW_ONLY
    weights: str = "raw"
    load: Callable[..., Any] | str | None = None
    normalize: str | os.PathLike[str] = "auto"
    chunk: int | None = None

    def __post_init__(self) -> None:
        if self.weights not in ("raw", "ema"):
            raise PolicyEvalError(f"weights must be raw or ema, not {self.weights!r}.")
        if self.chunk is not None:
            whole_number(self.chunk, "chunk", 1, MAX_STEPS)
        if not isinstance(self.normalize, str | os.PathLike) or not self.normalize:
            raise PolicyEvalError(f"normalize must be 'auto', 'none' or a path, not {self.normalize!r}.")
        if not (self.load is None or callable(self.load) or isinstance(self.load, str)):
            raise PolicyEvalError(f"load must be a function of a CheckpointFile, not {self.load!r}.")


def parse_checkpoint(text: str, base: Path) -> Checkpoint:
    """Parse the command-line form, `REFERENCE,key=value,...`.

    Args:
        text: What the user typed. If a file's own name holds `,key=value`, that part is no option.
        base: The folder that relative paths start from.
    """
    options: dict[str, Any] = {}
    reference = text
    while not os.path.exists(base / reference):
        rest, comma, last = reference.rpartition(",")
        key, equals, value = (part.strip() for part in last.partition("="))
        if not (comma and equals):
            break
        if key not in _OPTIONS:
            if "." in value or "/" in value:
                # This looks like the rest of a path.
                break
            raise PolicyEvalError(f"{text} has the unknown option {key!r}. The options are {choices(_OPTIONS)}.")
        if key in options:
            raise PolicyEvalError(f"{text} gives {key} twice. Give it once.")
        options[key] = value
        if key == "chunk" and value.isdecimal() and len(value) < 10:
            options[key] = int(value)
        reference = rest
    if not reference.strip():
        raise PolicyEvalError(f"{text!r} names no policy. If a variable should have, it is not set.")
    return Checkpoint(reference, **options)


def typed_options(checkpoint: Checkpoint) -> str:
    """Return the options as they follow the reference on the command line. Functions are left out."""
    defaults = Checkpoint(None)
    text = ""
    for key in _OPTIONS:
        value = getattr(checkpoint, key)
        if value != getattr(defaults, key) and not callable(value):
            text += f",{key}={value}"
    return text
