"""The arguments of a `GymTask` that say how its environments are made, kept and started."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.base.validation import MAX_EPISODES, switch
from pytest_policyeval.schema.setup import Bank
from pytest_policyeval.tasks.fingerprint.thorough import ThoroughReader
from pytest_policyeval.tasks.objects.copies import copy_data


@dataclass(frozen=True)
class Lifecycle:
    """The checked values of `seed_argument`, `reuse`, `starts` and `set_start`."""

    seed_argument: str | None = None
    reuse: bool = False
    starts: tuple[Any, ...] = ()
    set_start: Callable[[Any, Any], Any] | None = None
    bank: Bank | None = None

    @property
    def is_default(self) -> bool:
        return not (self.seed_argument or self.reuse or self.bank)


def read_lifecycle(
    seed_argument: str | None, reuse: bool, starts: Any, set_start: Callable[[Any, Any], Any] | None
) -> Lifecycle:
    """Check the four arguments, and copy the starts."""
    if switch(reuse, "reuse") and seed_argument is not None:
        raise PolicyEvalError(
            "seed_argument makes an environment for each episode's seed, and reuse=True keeps one for many episodes. "
            "If its constructor draws anything that its reset does not, leave out reuse. "
            "Otherwise leave out seed_argument."
        )
    if starts is None and set_start is None:
        return Lifecycle(seed_argument, reuse)
    if starts is None or set_start is None:
        raise PolicyEvalError(
            "starts and set_start go together: starts is a list of stored starts, and set_start(env, start) puts the "
            "environment in one and returns the first observation."
        )
    copies = _copied_starts(starts)
    # The reader shortens a path to its file's name, which two banks may well share.
    described = [f"path {start}" if isinstance(start, str | os.PathLike) else start for start in copies]
    content = ThoroughReader().describe(described).encode(errors="replace")
    bank = Bank(len(copies), hashlib.sha256(content).hexdigest())
    return Lifecycle(seed_argument, reuse, copies, set_start, bank)


def _copied_starts(starts: Any) -> tuple[Any, ...]:
    is_sequence = hasattr(starts, "__len__") and hasattr(starts, "__getitem__") and getattr(starts, "ndim", 1) > 0
    if not is_sequence or isinstance(starts, str | bytes | Mapping):
        raise PolicyEvalError(
            f"starts must be a list or an array with one entry for each start, not a {type(starts).__name__}. "
            "Load the starts, and give them in a list."
        )
    if hasattr(starts, "iloc"):
        raise PolicyEvalError("starts is a pandas object, which is indexed by label. Give starts.to_numpy().")
    if not 1 <= len(starts) <= MAX_EPISODES:
        raise PolicyEvalError(f"starts has {len(starts):,} entries, and must have from 1 to {MAX_EPISODES:,}.")
    return tuple(copy_data(starts[index]) for index in range(len(starts)))


def check_seed_argument(name: object, factory: object, fixed_keywords: Iterable[str]) -> None:
    """Raise unless the factory can be given each episode's seed under this name."""
    if not isinstance(name, str) or not name.isidentifier():
        raise PolicyEvalError(f'seed_argument must be the name of a keyword, as in seed_argument="seed", not {name!r}.')
    if name in fixed_keywords or name in getattr(factory, "keywords", ()):
        raise PolicyEvalError(
            f"seed_argument gives {name!r} each episode's seed, but the task also gives it a fixed value. Remove that."
        )
    if not callable(factory):
        return
    try:
        inspect.signature(factory).bind_partial(**{name: 0})
    except ValueError:
        # Some built-in functions have no signature to read.
        return
    except TypeError:
        raise PolicyEvalError(
            f"seed_argument is {name!r}, but GymTask's function takes no such keyword. "
            f"Write it as lambda {name}: MyEnv(seed={name})."
        ) from None
