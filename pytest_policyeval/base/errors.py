"""The package's two exceptions, and how to report any other exception as one of them."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from .package import PACKAGE_FOLDER

_PACKAGE = str(PACKAGE_FOLDER)
_HIDDEN_FILES = ("/contextlib.py", "/torch/nn/modules/module.py", "/importlib/__init__.py")
_FRAMES_SHOWN = 8
_CHOICES_SHOWN = 4

FULL_GPU_CURE = "Lower --policy-batch, or run fewer workers on each GPU"
NO_VALUE = (
    "the policy has no value function. Give it a method value(observation) that returns a number for each episode; "
    "in TorchScript, mark it @torch.jit.export."
)


class PolicyEvalError(Exception):
    """The evaluation cannot give a trustworthy number. Under pytest, the run exits with 2."""

    __module__ = "pytest_policyeval"


class GateFailed(AssertionError):
    """The evaluation is valid, and the policy did not meet a gate."""

    __module__ = "pytest_policyeval"


def choices(names: Iterable[object]) -> str:
    """Format the valid choices for an error message."""
    return ", ".join(map(repr, names)) or "none"


def some_choices(names: Sequence[object]) -> str:
    """Format the first few of what may be hundreds of choices, such as a network's tensors."""
    text = choices(names[:_CHOICES_SHOWN])
    if len(names) > _CHOICES_SHOWN:
        text += f" and {len(names) - _CHOICES_SHOWN} more"
    return text


def explain(error: BaseException, doing: str) -> PolicyEvalError:
    """Return an error that says what was being done, the cause, and where in the user's code."""
    if isinstance(error, PolicyEvalError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    # This is torch's error for a full GPU.
    if type(error).__name__ == "OutOfMemoryError":
        cause += f"\n{FULL_GPU_CURE}."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_shown(frame)]
    lines = [f"{doing}: {cause}"]
    for frame in frames[-_FRAMES_SHOWN:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines.append(f"    {frame.line}")
    return PolicyEvalError("\n".join(lines).rstrip())


def _is_shown(frame: traceback.FrameSummary) -> bool:
    """Return whether a frame is outside this package and the wrappers that only pass a call on."""
    if frame.filename.startswith((_PACKAGE, "<frozen ")):
        return False
    return not frame.filename.endswith(_HIDDEN_FILES)


@contextmanager
def error_context(doing: str) -> Iterator[None]:
    """Report whatever the block raises as an error in `doing`.

    That includes `sys.exit`, `pytest.skip` and `pytest.fail`, none of which may pass for a result.
    """
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise explain(error, doing) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise PolicyEvalError(
            f"this needs the module {error.name}, which is not installed. "
            f"Install pytest-policyeval with its [{extra}] extra."
        ) from None
