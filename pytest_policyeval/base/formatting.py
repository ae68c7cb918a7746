"""How numbers and users' text are put into sentences, the same in gates and in reports."""

import math
import os
import shlex
import sys
from collections.abc import Sequence

# Keeps 0.29 * 100 = 28.999999999999996 from being rounded outward to 28.
_SLACK = 1e-9


def percent(rate: float) -> str:
    """Format a rate with enough decimals that only 0 shows as 0% and only 1 as 100%."""
    for decimals in range(1, 8):
        shown = round(rate * 100, decimals)
        if 0 < shown < 100:
            break
    return f"{shown:.{decimals}f}".rstrip("0").rstrip(".") + "%"


def _round_outward(low: float, high: float) -> tuple[int, int]:
    """Return the narrowest interval of whole percents that contains an interval of rates."""
    return math.floor(low * 100 + _SLACK), math.ceil(high * 100 - _SLACK)


def likely(low: float, high: float) -> str:
    """Format a confidence interval of rates, rounded outward to whole percent."""
    low_percent, high_percent = _round_outward(low, high)
    return f"{low_percent} to {high_percent}%"


def bound(rate: float, up: bool) -> str:
    """Format one end of an interval of rates, with the decimals that tell it from 0 and 100%.

    Args:
        rate: The end, from 0 to 1.
        up: Whether to round up, as for an upper end.
    """
    distance_from_edge = max(min(rate, 1 - rate), 1e-9)
    decimals = max(1, 1 - math.floor(math.log10(distance_from_edge * 100)))
    scale = 10**decimals
    if up:
        shown = math.ceil(rate * 100 * scale - _SLACK)
    else:
        shown = math.floor(rate * 100 * scale + _SLACK)
    return f"{shown / scale:.10g}%"


def one_sided(level: float) -> str:
    """Format a one-sided significance level as a percentage."""
    return f"{level * 100:.3g}%"


def possible_drop(low: float) -> str:
    """Say how large a drop remains possible, given the lower end of a difference of rates."""
    drop = max(math.ceil(-low * 100), 1)
    return f"A drop of up to {counted(drop, 'point')} is still possible."


def in_points(rate: float) -> str:
    """Format a difference of rates in percentage points."""
    if rate == 0.01:
        return "1 point"
    return f"{rate * 100:.4g} points"


def points(difference: float, low: float, high: float) -> str:
    """Format a difference of rates and its interval, rounded outward, in percentage points."""
    shown = "0"
    if difference:
        shown = f"{difference * 100:+.3g}"
    if math.isnan(low):
        return f"{shown} points"
    low_text, high_text = map(_signed, _round_outward(low, high))
    # An interval that leaves out 0 must not be shown to reach it.
    if low > 0 and low_text == "0":
        low_text = f"+{_first_digit(low * 100):g}"
    if high < 0 and high_text == "0":
        high_text = f"-{_first_digit(-high * 100):g}"
    return f"{shown} points, likely {low_text} to {high_text}"


def _signed(value: int) -> str:
    if value == 0:
        return "0"
    return f"{value:+d}"


def _first_digit(value: float) -> float:
    """Round a positive value down to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return math.floor(value / unit) * unit


def number(value: float) -> str:
    """Format a value with four significant digits, or as a whole number if it is in the thousands."""
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 episode" or "2,000 episodes"."""
    return f"{count:,} {_plural(noun, count)}"


def _plural(noun: str, count: int) -> str:
    if count == 1:
        return noun
    return f"{noun}s"


def episode_list(numbers: Sequence[int], shown: int = 8) -> str:
    """List the first `shown` episode numbers, and count the rest."""
    listed = ", ".join(map(str, numbers[:shown]))
    text = f"{_plural('episode', len(numbers))} {listed}"
    if len(numbers) > shown:
        text += f" and {len(numbers) - shown:,} more"
    return text


def printable(text: str) -> str:
    """Return a user's text on one line, with its control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def utf8_path(path: str | os.PathLike[str]) -> str:
    """Spell a path for a compiled library, which opens its UTF-8 bytes whatever Python's locale."""
    if os.name == "nt":
        return os.fsdecode(path)
    return os.fsencode(path).decode(errors="surrogateescape")


def command_line(words: Sequence[str]) -> str:
    """Join words into a command for a POSIX shell."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    # If the terminal lacks a character, pytest prints an escape that no shell reads.
    if _terminal_can_show(word):
        return shlex.quote(word)
    octets = word.encode(errors="surrogateescape")
    return "$'" + "".join(map(_escaped, octets)) + "'"


def _terminal_can_show(word: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return word.isprintable() and word.encode(encoding, "replace").decode(encoding) == word


def _escaped(octet: int) -> str:
    """Spell one byte inside a shell's $'...' quotes."""
    if 32 <= octet < 127 and octet not in b"'\\":
        return chr(octet)
    return f"\\{octet:03o}"
