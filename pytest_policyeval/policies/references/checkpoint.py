"""A reference to a policy, with the options for loading it."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import MAX_STEPS, whole_number
from pytest_policyeval.policies.holder import PolicyHolder

SERVER_SCHEMES = ("ws://", "wss://")
TRANSFORMS = ("observe", "act")
_OPTIONS = ("weights", "load", "normalize", "chunk", *TRANSFORMS, "protocol", "concurrency")
_WHOLE_NUMBERS = ("chunk", "concurrency")
_PROTOCOLS = ("openpi", "vla-eval")
# Each request in flight has a connection, and a process may usually open 1,024 files.
_MAX_CONCURRENCY = 512


@dataclass(frozen=True)
class Checkpoint(PolicyHolder):
    """A policy and how to load it. On the command line: `run.ckpt,weights=ema,chunk=8`.

    Args:
        reference: A file, a folder, `RUN:best`, `RUN:latest`, `module:attribute`, `ws://host:port`,
            replicas as `ws://a:8000+ws://b:8000`, `noop`, `random`, or the policy itself.
        weights: `"raw"`, or `"ema"` for the averaged weights.
        load: A function `load(file) -> policy`, or its `module:attribute`. It replaces the marker's.
        normalize: `"auto"` to find the observation statistics saved beside the file, their path, or
            `"none"` if there are none.
        chunk: How many steps to run of each `(batch, horizon, dim)` result of the policy.
        observe: A function from a batch of the task's observations to a batch of this policy's, or
            its `module:attribute`. It is called in every step.
        act: The same from one step of this policy's actions to the task's.
        protocol: What a server speaks: `"openpi"` or `"vla-eval"`.
        concurrency: The most requests in flight to a server and its replicas together. The default
            is 16, or as many connections as they take.
    """

    reference: Any
    _: KW_ONLY
    weights: str = "raw"
    load: Callable[..., Any] | str | None = None
    normalize: str | os.PathLike[str] = "auto"
    chunk: int | None = None
    observe: Callable[..., Any] | str | None = None
    act: Callable[..., Any] | str | None = None
    protocol: str = "openpi"
    concurrency: int | None = None

    def __post_init__(self) -> None:
        if self.weights not in ("raw", "ema"):
            raise PolicyEvalError(f"weights must be raw or ema, not {self.weights!r}.")
        if self.chunk is not None:
            whole_number(self.chunk, "chunk", 1, MAX_STEPS)
        if not isinstance(self.normalize, str | os.PathLike) or not self.normalize:
            raise PolicyEvalError(f"normalize must be 'auto', 'none' or a path, not {self.normalize!r}.")
        if not (self.load is None or callable(self.load) or isinstance(self.load, str)):
            raise PolicyEvalError(f"load must be a function of a CheckpointFile, not {self.load!r}.")
        for option in TRANSFORMS:
            function = getattr(self, option)
            if not (function is None or callable(function) or isinstance(function, str)):
                raise PolicyEvalError(f"{option} must be a function of a batch, not {function!r}.")
        if self.protocol not in _PROTOCOLS:
            raise PolicyEvalError(f"protocol must be one of {choices(_PROTOCOLS)}, not {self.protocol!r}.")
        if self.concurrency is not None:
            whole_number(self.concurrency, "concurrency", 1, _MAX_CONCURRENCY)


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
            if ("." in value or "/" in value) and not reference.startswith(SERVER_SCHEMES):
                # This looks like the rest of a path.
                break
            raise PolicyEvalError(f"{text} has the unknown option {key!r}. The options are {choices(_OPTIONS)}.")
        if key in options:
            raise PolicyEvalError(f"{text} gives {key} twice. Give it once.")
        options[key] = value
        if key in _WHOLE_NUMBERS and value.isdecimal() and len(value) < 10:
            options[key] = int(value)
        reference = rest
    if not reference.strip():
        raise PolicyEvalError(f"{text!r} names no policy. If a variable should have, it is not set.")
    return Checkpoint(reference, **options)


def given_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the options that differ from their defaults."""
    defaults = Checkpoint(None)
    return {key: getattr(checkpoint, key) for key in _OPTIONS if getattr(checkpoint, key) != getattr(defaults, key)}


def typed_options(checkpoint: Checkpoint) -> str:
    """Return the options as they follow the reference on the command line. Functions are left out."""
    return "".join(f",{key}={value}" for key, value in given_options(checkpoint).items() if not callable(value))


def can_be_typed(checkpoint: Checkpoint) -> bool:
    """Tell whether the command line can spell a checkpoint, which it cannot if that holds objects."""
    has_name = isinstance(checkpoint.reference, str | os.PathLike)
    return has_name and not any(map(callable, given_options(checkpoint).values()))
