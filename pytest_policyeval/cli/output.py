"""This module prints a subcommand's output."""

import sys


def write_output(text: str) -> None:
    """Write to standard output, with the characters that its encoding lacks spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
