"""The two ways in which an evaluation says no, and how a user's exception becomes one of them."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from .package import PACKAGE_FOLDER

_PACKAGE = str(PACKAGE_FOLDER)
_PLUMBING = ("/contextlib.py", "/torch/nn/modules/module.py", "/importlib/__init__.py")
_FRAMES_SHOWN = 8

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
    """Valid choices, for an error message."""
    return ", ".join(map(repr, names)) or "none"


def some_choices(names: Sequence[object]) -> str:
    """The first few of what may be hundreds, such as a network's tensors."""
    return choices(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def explain(error: BaseException, doing: str) -> PolicyEvalError:
    """Turn any exception into ours: what was being done, the cause, and the frames outside this package."""
    cause = str(error) if isinstance(error, PolicyEvalError) else f"{type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen ")) and not frame.filename.endswith(_PLUMBING)
    ]
    where = "".join(
        f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n'
        for frame in frames[-_FRAMES_SHOWN:]
    )
    return PolicyEvalError(f"{doing}: {cause}\n{where}".rstrip())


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
