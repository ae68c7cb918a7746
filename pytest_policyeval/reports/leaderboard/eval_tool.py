"""A user's class that turns a results folder into one number, and the text in which it answers."""

import math
import re
import reprlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, SupportsFloat

# Narrower than float(), which also takes "nan", "1_0" and the digits of other scripts.
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_EXPECTED = 'Return self.format_result(value), which gives "SUCCESS, <float>", or "FAILURE," and the reason.'


class EvalTool(ABC):
    """Scores a finished run. Any class with `run_evaluation` serves as well as a subclass."""

    __module__ = "pytest_policyeval"

    #: The number's name on a leaderboard. By default, it is named after the class.
    primary_metric: str | None = None
    #: Without a direction, `policyeval leaderboard` ranks the number only when it is given `--better`.
    better: Literal["higher", "lower"] | None = None

    @abstractmethod
    def run_evaluation(self, results_dir: str) -> str:
        """Read the results folder, and return `SUCCESS, <float>` or `FAILURE,`. Further lines are details."""

    @staticmethod
    def format_result(value: SupportsFloat) -> str:
        """`SUCCESS, <value>`, with every digit kept. Raises ValueError for NaN and infinities."""
        if not math.isfinite(value):
            raise ValueError(f'a result must be a finite number, not {value}. Return "FAILURE," where there is none.')
        return f"SUCCESS, {float(value)!r}"


@dataclass(frozen=True)
class ToolResult:
    # Finite, or None for a failure.
    value: float | None
    details: str = ""


def finite_decimal(text: str) -> float | None:
    """The number that the text spells, if it can be read in only one way."""
    return float(text) if _DECIMAL.fullmatch(text) and math.isfinite(float(text)) else None


def parse_result(answer: object) -> ToolResult:
    """Read what `run_evaluation` returned. Whatever is not plainly a success is a failure that says why."""
    if not isinstance(answer, str):
        return ToolResult(None, f"run_evaluation returned {reprlib.repr(answer)}, which is not text. {_EXPECTED}")
    first, *further = re.split(r"\r\n|\r|\n", answer.strip())
    status, _, rest = (part.strip() for part in first.partition(","))
    if status == "FAILURE":
        return ToolResult(None, "\n".join([rest, *further]).strip() or "it gave no reason.")
    if status == "SUCCESS" and (value := finite_decimal(rest)) is not None:
        return ToolResult(value, "\n".join(further))
    fault = "does not end in one finite number" if status == "SUCCESS" else "is not a result"
    return ToolResult(None, "\n".join([f"its first line, {first[:200]!r}, {fault}. {_EXPECTED}", *further]))
