"""The trace of a signal that some steps lack.

It holds NaN there, and refuses to read that as true or false.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from pytest_policyeval.base.errors import PolicyEvalError

from .trees import Array, Mask

# These say where the gaps are, so their results have none.
_GAP_TESTS = (np.isnan, np.isfinite, np.isinf)
_AND = (np.logical_and, np.bitwise_and)
_OR = (np.logical_or, np.bitwise_or)
_JOINS = (np.stack, np.concatenate, np.hstack, np.vstack, np.column_stack)
# These take a NaN in their first argument for true, or for the largest or smallest value.
_MISREAD_NAN = (np.where, np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero, np.argmax, np.argmin)


def partial_trace(name: str, values: Array, present: Mask) -> Array:
    """Return the trace of the signal `name`.

    `present` says for each step whether `values` has a value there.
    """
    if present.all():
        return values
    filled = np.where(present.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)
    trace: Array = _marked(filled, name)
    return trace


def _refuse(name: str) -> NoReturn:
    raise PolicyEvalError(
        f"the signal {name!r} is absent on some steps, and this result depends on how those are read. Read "
        f"episode.final[{name!r}], keep the steps that have it with trace[~np.isnan(trace)], or give the others a "
        "value with np.nan_to_num(trace, nan=0)."
    )


class AbsentValue(np.float64):
    """The NaN of a step that lacks the signal. Comparing it, or testing its truth, is an error."""

    signal: str

    def __bool__(self) -> NoReturn:
        _refuse(self.signal)

    def _compare(self, other: object) -> NoReturn:
        _refuse(self.signal)

    __lt__ = __le__ = __gt__ = __ge__ = _compare

    def __ne__(self, other: object) -> Any:
        # x != x is a test for NaN.
        if other is self:
            return True
        _refuse(self.signal)

    def _stay_absent(self, *others: object) -> Any:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _stay_absent
    __truediv__ = __rtruediv__ = __pow__ = __abs__ = __neg__ = _stay_absent


class PartialTrace(np.ndarray[Any, Any]):
    """An array that knows which of its entries stand for absent steps, also after a comparison.

    A reduction, such as `any` or `max`, is an error if leaving out those entries would change its
    result.
    """

    signal: str
    # Where the gaps are, in an array that cannot hold NaN.
    _gaps: Mask | None

    def __array_finalize__(self, source: Any) -> None:
        self.signal = getattr(source, "signal", "")
        gaps = getattr(source, "_gaps", None)
        self._gaps = None
        if gaps is not None and gaps.size == self.size:
            self._gaps = gaps.reshape(self.shape)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        values = np.asarray(self)[index]
        gaps = _gaps_in(self)[index]
        if np.ndim(values) or not np.any(gaps):
            return _marked(values, self.signal, gaps)
        if self.dtype.kind != "f":
            _refuse(self.signal)
        return self._absent()

    def _absent(self) -> AbsentValue:
        absent = AbsentValue(np.nan)
        absent.signal = self.signal
        return absent

    def __setitem__(self, index: Any, values: Any) -> None:
        np.asarray(self)[index] = values
        if self._gaps is not None:
            self._gaps = self._gaps.copy()
            self._gaps[index] = _gaps_in(values)

    def __bool__(self) -> bool:
        self._refuse_gaps()
        return bool(np.asarray(self))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(invalid="ignore"):
            return _marked(np.asarray(self).astype(dtype, *args, **kwargs), self.signal, _gaps_in(self))

    def tolist(self) -> Any:
        if self.dtype.kind != "f":
            return np.asarray(self).tolist()
        return [step if isinstance(step, AbsentValue) else step.tolist() for step in self]

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)

    def nonzero(self) -> Any:
        return np.nonzero(self)

    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        return np.argmax(self, *args, **kwargs)

    def argmin(self, *args: Any, **kwargs: Any) -> Any:
        return np.argmin(self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        arguments = _plain(inputs)
        plain_keywords = {name: _plain(value) for name, value in keywords.items()}
        if method == "reduce":
            return self._reduce(ufunc, inputs[0], plain_keywords)
        # The gaps are found before the call, which may write into an input.
        gaps: Any = np.False_
        if method == "__call__":
            gaps = _result_gaps(ufunc, inputs)
        elif method == "accumulate":
            gaps = np.logical_or.accumulate(_gaps_in(inputs[0]), axis=keywords.get("axis", 0))
        result = getattr(ufunc, method)(*arguments, **plain_keywords)
        if isinstance(result, np.floating) and np.isnan(result):
            return self._absent()
        if not isinstance(result, np.ndarray):
            return result
        return _marked(result, self.signal, gaps)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.any, np.all):
            return super().__array_function__(function, types, args, kwargs)
        if function in _MISREAD_NAN and isinstance(args[0], PartialTrace):
            condition = args[0]
            # A comparison that was false for the absent steps selects among the others, which is as
            # it was meant.
            if function is np.argmin or np.asarray(condition)[_gaps_in(condition)].any():
                condition._refuse_gaps()
        result = function(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
        if isinstance(result, np.floating) and np.isnan(result):
            self._refuse_gaps()
        if isinstance(result, np.ndarray) and result.dtype.kind == "f":
            return _marked(result, self.signal)
        if function in _JOINS:
            gaps = [np.broadcast_to(_gaps_in(part), np.shape(part)) for part in args[0]]
            return _marked(result, self.signal, function(gaps, *args[1:2], **_only_axis(kwargs)))
        return result

    def _reduce(self, ufunc: np.ufunc, trace: Any, keywords: dict[str, Any]) -> Any:
        values = np.asarray(trace)
        result = ufunc.reduce(values, **keywords)
        counted = keywords.pop("where", True)
        gaps = _gaps_in(trace) & counted
        axes = {"axis": keywords.get("axis", 0), "keepdims": keywords.get("keepdims", False)}
        # Reducing a step's own entries gives a trace again, with the same gaps.
        still_absent = gaps.all(**axes)
        if np.ndim(result) and np.array_equal(still_absent, gaps.any(**axes)):
            return _marked(result, self.signal, still_absent)
        if not gaps.any():
            return result
        if still_absent.any() and ufunc is not np.logical_or:
            _refuse(self.signal)
        keywords.pop("out", None)
        if ufunc.identity is None:
            # The maximum and the minimum need a start, and these never win.
            values = values.astype(float)
            if ufunc in (np.minimum, np.fmin):
                keywords.setdefault("initial", np.inf)
            else:
                keywords.setdefault("initial", -np.inf)
        if not np.array_equal(result, ufunc.reduce(values, where=~gaps & counted, **keywords)):
            _refuse(self.signal)
        return result

    def refuse_if_gaps_matter(self, reduce: Callable[[Any], Any]) -> None:
        """Raise unless these are booleans, and `reduce` gives the same with and without the absent steps."""
        if self.dtype.kind == "f":
            self._refuse_gaps()
        reduce(self)

    def _refuse_gaps(self) -> None:
        if _gaps_in(self).any():
            _refuse(self.signal)


def _only_axis(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name == "axis"}


def _gaps_in(values: Any) -> Any:
    if not isinstance(values, PartialTrace):
        return np.False_
    if values.dtype.kind == "f":
        return np.isnan(np.asarray(values))
    if values._gaps is None:
        return np.zeros(values.shape, bool)
    return values._gaps


def _marked(values: Any, signal: str, gaps: Any = np.False_) -> Any:
    """Return `values` as a `PartialTrace` if it has gaps, and otherwise as it is.

    In floats, the NaNs are the gaps.
    """
    if not isinstance(values, np.ndarray):
        return values
    is_float = values.dtype.kind == "f"
    if is_float:
        gaps = np.isnan(values)
    if not np.any(gaps):
        return values
    trace = values.view(PartialTrace)
    trace.signal = signal
    if not is_float:
        trace._gaps = np.broadcast_to(gaps, values.shape)
    return trace


def _result_gaps(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
    if ufunc in _GAP_TESTS:
        return np.False_
    gaps = np.False_
    for values in inputs:
        gaps = gaps | _gaps_in(values)
    if ufunc in (*_AND, *_OR):
        # One known operand can settle the result, as in np.isnan(trace) | (trace < 1).
        for values in inputs:
            settles = (np.asarray(values) != 0) == (ufunc in _OR)
            gaps = gaps & ~(settles & ~_gaps_in(values))
    return gaps


def _plain(value: Any) -> Any:
    if isinstance(value, PartialTrace):
        return np.asarray(value)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value
