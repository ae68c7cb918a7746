"""How numbers and users' text are put into sentences, the same in gates and in reports."""

import math
import os
import shlex
import sys
from collections.abc import Sequence

# Keeps 0.29 * 100 = 28.999999999999996 from being rounded outward to 28.
_SLACK = 1e-9


def percent(rate: float) -> str:
    """A rate with as many decimals as it takes never to show 0% or 100% for something else."""
    for decimals in range(1, 8):
        shown = round(rate * 100, decimals)
        if 0 < shown < 100:
            break
    return f"{shown:.{decimals}f}".rstrip("0").rstrip(".") + "%"


def _outward(low: float, high: float) -> tuple[int, int]:
    return math.floor(low * 100 + _SLACK), math.ceil(high * 100 - _SLACK)


def likely(low: float, high: float) -> str:
    """An interval of rates, rounded outward to whole percent."""
    return "{} to {}%".format(*_outward(low, high))


def bound(rate: float, up: bool) -> str:
    """One end of an interval of rates, rounded outward to the decimals that tell it from 0 and 100%."""
    scale = 10 ** max(1, 1 - math.floor(math.log10(max(min(rate, 1 - rate), 1e-9) * 100)))
    shown = math.ceil(rate * 100 * scale - _SLACK) if up else math.floor(rate * 100 * scale + _SLACK)
    return f"{shown / scale:.10g}%"


def one_sided(level: float) -> str:
    return f"{level * 100:.3g}%"


def possible_drop(low: float) -> str:
    """From the lower end of a difference of rates."""
    return f"A drop of up to {counted(max(math.ceil(-low * 100), 1), 'point')} is still possible."


def in_points(rate: float) -> str:
    return f"{rate * 100:.4g} point{'' if rate == 0.01 else 's'}"


def points(difference: float, low: float, high: float) -> str:
    """A difference of rates with its interval, rounded outward, in percentage points."""
    shown = f"{difference * 100:+.3g}" if difference else "0"
    if math.isnan(low):
        return f"{shown} points"
    ends = [f"{end:+d}" if end else "0" for end in _outward(low, high)]
    # An interval that leaves out 0 must not be shown to reach it.
    if low > 0 and ends[0] == "0":
        ends[0] = f"+{_first_digit(low * 100):g}"
    if high < 0 and ends[1] == "0":
        ends[1] = f"-{_first_digit(-high * 100):g}"
    return "{} points, likely {} to {}".format(shown, *ends)


def _first_digit(value: float) -> float:
    """Round a positive value down to one digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return math.floor(value / unit) * unit


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def episode_list(numbers: Sequence[int], shown: int = 8) -> str:
    more = f" and {len(numbers) - shown:,} more" if len(numbers) > shown else ""
    return f"episode{'' if len(numbers) == 1 else 's'} {', '.join(map(str, numbers[:shown]))}{more}"


def printable(text: str) -> str:
    """Users' text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def utf8_path(path: str | os.PathLike[str]) -> str:
    """For compiled libraries, which open the name's UTF-8 bytes whatever the locale that Python read it in."""
    return os.fsdecode(path) if os.name == "nt" else os.fsencode(path).decode(errors="surrogateescape")


def command_line(words: Sequence[str]) -> str:
    """A command for a POSIX shell."""
    return " ".join(shlex.quote(word) if _showable(word) else _escaped(word) for word in words)


def _showable(word: str) -> bool:
    """Where the terminal lacks a character, pytest prints an escape that no shell reads."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return word.isprintable() and word.encode(encoding, "replace").decode(encoding) == word


def _escaped(word: str) -> str:
    octets = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in octets) + "'"
