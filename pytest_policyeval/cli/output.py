"""This module prints a subcommand's output."""

import os
import sys


def write_output(text: str) -> None:
    """Write to standard output, with the characters that its encoding lacks spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has seen enough. The subcommand goes on, since its exit code may be a verdict.
        discard_output()


def discard_output() -> None:
    """Drop all further output. Python flushes standard output as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
