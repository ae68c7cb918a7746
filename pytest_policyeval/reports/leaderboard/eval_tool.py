"""This module defines `EvalTool`, which scores a results folder, and parses its answer."""

import math
import re
import reprlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, SupportsFloat

# This is stricter than float(), which also takes "nan", "1_0" and the digits of other scripts.
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_EXPECTED = 'Return self.format_result(value), which gives "SUCCESS, <float>", or "FAILURE," and the reason.'


class EvalTool(ABC):
    """An EvalTool turns a finished run into one number for a leaderboard.

    Any class with a `run_evaluation` method serves as well as a subclass.

    Attributes:
        primary_metric: The number's name on a leaderboard. By default, it is named after the class.
        better: Whether a higher or a lower number is better. Without it, `policyeval leaderboard`
            ranks the number only when it is given `--better`.
    """

    __module__ = "pytest_policyeval"

    primary_metric: str | None = None
    better: Literal["higher", "lower"] | None = None

    @abstractmethod
    def run_evaluation(self, results_dir: str) -> str:
        """Score a run.

        Args:
            results_dir: The path of the run's results folder.

        Returns:
            `SUCCESS, <float>`, or `FAILURE,` and the reason. Any further lines are details.
        """

    @staticmethod
    def format_result(value: SupportsFloat) -> str:
        """Return `SUCCESS, <value>`, with every digit kept.

        Args:
            value: The score, in the tool's own unit.

        Raises:
            ValueError: The value is NaN or infinite.
        """
        if not math.isfinite(value):
            raise ValueError(f'a result must be a finite number, not {value}. Return "FAILURE," where there is none.')
        return f"SUCCESS, {float(value)!r}"


@dataclass(frozen=True)
class ToolResult:
    """A tool's result is a finite number, or None for a failure, with any details."""

    value: float | None
    details: str = ""


def finite_decimal(text: str) -> float | None:
    """Return the finite number that the text spells, if it can be read in only one way."""
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return None


def parse_result(answer: object) -> ToolResult:
    """Parse what `run_evaluation` returned. Anything but a plain success is an explained failure."""
    if not isinstance(answer, str):
        return ToolResult(None, f"run_evaluation returned {reprlib.repr(answer)}, which is not text. {_EXPECTED}")
    first_line, *details = re.split(r"\r\n|\r|\n", answer.strip())
    status, _, rest = (part.strip() for part in first_line.partition(","))
    if status == "FAILURE":
        reason = "\n".join([rest, *details]).strip()
        return ToolResult(None, reason or "it gave no reason.")
    if status == "SUCCESS":
        value = finite_decimal(rest)
        if value is not None:
            return ToolResult(value, "\n".join(details))
        fault = "does not end in one finite number"
    else:
        fault = "is not a result"
    message = f"its first line, {first_line[:200]!r}, {fault}. {_EXPECTED}"
    return ToolResult(None, "\n".join([message, *details]))
