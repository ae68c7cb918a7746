"""This module reads an episodes.csv back, also after a spreadsheet has saved it."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError

RESTORE = "Restore the file as policyeval wrote it, or run the evaluation again."

_REQUIRED_COLUMNS = (
    "evaluation",
    "role",
    "episode",
    "seed",
    "success",
    "steps",
    "total_reward",
    "problem",
    "start",
    "digest",
)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
# A spreadsheet writes booleans in its own language.
_TRUE = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda", "истина")
_FALSE = ("false", "0", "no", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "ложь")
_BOOLEANS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
# These begin an .xlsx or .ods file, and an .xls file.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NUMERIC_COLUMNS = ("total_reward", "duration_s", "steps", "seed")
# The decimal mark decides what may stand between thousands.
_THOUSANDS_SEPARATORS = {".": r"[,\s'\u2019]", ",": r"[.\s'\u2019]"}


def _number_pattern(decimal_mark: str) -> re.Pattern[str]:
    separator = _THOUSANDS_SEPARATORS[decimal_mark]
    has_a_digit = rf"(?=[{decimal_mark}]?\d)"
    whole_part = rf"(\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+)"
    fraction = rf"([{decimal_mark}]\d*)?"
    exponent = r"([eE][-+]?\d+)?"
    return re.compile(f"[-+]?{has_a_digit}{whole_part}{fraction}{exponent}")


_NUMBER_PATTERNS = {mark: _number_pattern(mark) for mark in _THOUSANDS_SEPARATORS}


class NameMatcher:
    """A name matcher finds the name that a cell stands for, after a spreadsheet has saved it.

    Args:
        names: The names as report.json has them.
        escaped: Whether policyeval writes an apostrophe before such a name where it looks like a
            formula. A spreadsheet may keep that apostrophe or drop it.
    """

    def __init__(self, names: Iterable[str], *, escaped: bool) -> None:
        written = {name: name.encode(errors="backslashreplace").decode() for name in names}
        self._loose = {_normalise(text): name for name, text in written.items()}
        # A later entry wins, so the most literal spelling comes last.
        self._exact = {text: name for name, text in written.items()}
        if escaped:
            self._exact |= {"'" + text: name for name, text in written.items()}
            self._exact |= {text: name for name, text in written.items() if not text.startswith("'")}

    def find(self, cell: str) -> str | None:
        """Return the name that the cell stands for, or None if there is none."""
        if cell in self._exact:
            return self._exact[cell]
        return self._loose.get(_normalise(cell))


def _normalise(text: str) -> str:
    """Remove the differences of Unicode form, leading apostrophes, spacing and case."""
    text = unicodedata.normalize("NFC", text).strip().lstrip("'")
    return " ".join(text.split()).casefold()


@dataclass(frozen=True, slots=True)
class CsvRow:
    """A CSV row holds its cells, and the number of the line on which it starts."""

    line_number: int
    cells: Sequence[str]


class _Header(NamedTuple):
    delimiter: str
    row: CsvRow


class Sheet:
    """A sheet holds the rows of an episodes.csv, and parses their cells.

    Args:
        path: The file, which is read at once.

    Raises:
        PolicyEvalError: The file is not a table with the columns of an episodes.csv.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._decode(path.read_bytes())
        # The csv module refuses a cell of over 131,072 characters, which a name may have.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        delimiter, header = self._find_header(text)
        self._columns = self._index_columns(header)
        self.rows = [row for row in self._split(text, delimiter) if row.line_number > header.line_number]
        width = len(header.cells)
        for row in self.rows:
            if "".join(row.cells[width:]).strip():
                raise self.error(row, f"it has {len(row.cells)} cells, and the header has {width}")
        self._decimal_mark = self._find_decimal_mark(delimiter)

    def columns(self, prefix: str) -> dict[str, str]:
        """Return the columns that start with `prefix`, by the rest of their name."""
        return {name.removeprefix(prefix): name for name in self._columns if name.startswith(prefix)}

    def require_columns(self, *names: str) -> None:
        """Raise unless the sheet has all of these columns."""
        for name in names:
            if name not in self._columns:
                raise PolicyEvalError(f"{self.path} has no column {name}. {RESTORE}")

    def text(self, row: CsvRow, column: str) -> str:
        """Return a cell as it stands in the file."""
        index = self._columns[column]
        if index >= len(row.cells):
            # Some spreadsheets leave out a row's last cells where they are empty.
            return ""
        return row.cells[index]

    def word(self, row: CsvRow, column: str) -> str:
        """Return a cell in lower case, without surrounding spaces or a leading apostrophe."""
        return self.text(row, column).strip().removeprefix("'").lower()

    def boolean(self, row: CsvRow, column: str) -> bool | None:
        """Return a cell as a boolean, or None if it is empty."""
        word = self.word(row, column)
        if word and word not in _BOOLEANS:
            raise self._cell_error(row, column, "true or false")
        return _BOOLEANS.get(word)

    def number(self, row: CsvRow, column: str) -> float | None:
        """Return a cell as a finite number, or None if it is empty."""
        word = self.word(row, column).replace("\N{MINUS SIGN}", "-")
        if not word:
            return None
        if word in _BOOLEANS:
            return float(_BOOLEANS[word])
        mark = self._decimal_mark
        if _NUMBER_PATTERNS[mark].fullmatch(word):
            ungrouped = re.sub(_THOUSANDS_SEPARATORS[mark], "", word)
            value = float(ungrouped.replace(",", "."))
            if math.isfinite(value):
                return value
        expected = (
            f"a number with the decimal mark {mark!r} that the rest of the file has. "
            "A spreadsheet may have reformatted it"
        )
        raise self._cell_error(row, column, expected)

    def integer(self, row: CsvRow, column: str) -> int:
        """Return a cell as an integer. It must not be empty."""
        value = self.number(row, column)
        if value is None or not value.is_integer():
            raise self._cell_error(row, column, "a whole number")
        return int(value)

    def error(self, row: CsvRow, fault: str) -> PolicyEvalError:
        """Return an error that names the file, the row's line, the fault and the cure."""
        return PolicyEvalError(f"{self.path}, line {row.line_number}: {fault}. {RESTORE}")

    def _cell_error(self, row: CsvRow, column: str, expected: str) -> PolicyEvalError:
        return self.error(row, f"{column} is {self.text(row, column)!r:.60}, not {expected}")

    def _decode(self, content: bytes) -> str:
        if content.startswith(_WORKBOOK_SIGNATURES):
            raise PolicyEvalError(f"{self.path} is a spreadsheet's workbook, not text. Save it as CSV.")
        # This tells the Unicode encodings apart by a byte-order mark, or by an ASCII first character.
        encoding = json.detect_encoding(content)
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            if not encoding.startswith("utf-8"):
                name = encoding.removesuffix("-le").removesuffix("-be").upper()
                raise PolicyEvalError(f"{self.path} starts as {name}, but is cut short or damaged. {RESTORE}") from None
            # A wrong guess can only spoil names, and those are checked against report.json.
            text = content.decode("cp1252", errors="replace")
        # Some programs add a second byte-order mark, or DOS's end-of-file character.
        return text.lstrip("\ufeff").rstrip("\x1a")

    def _find_header(self, text: str) -> _Header:
        """Find the header and the delimiter. A title, or Excel's `sep=;`, may stand above it."""
        fewest_missing = list(_REQUIRED_COLUMNS)
        for delimiter in _DELIMITERS:
            # A quoted name may hold line breaks, so the header is a row and not a line of text.
            for row in islice(self._split(text, delimiter), _HEADER_WITHIN_ROWS):
                names = set(map(_column_name, row.cells))
                missing = [name for name in _REQUIRED_COLUMNS if name not in names]
                if not missing:
                    return _Header(delimiter, row)
                fewest_missing = min(fewest_missing, missing, key=len)
        if not text.strip():
            raise PolicyEvalError(f"{self.path} is empty. {RESTORE}")
        if len(fewest_missing) < len(_REQUIRED_COLUMNS):
            raise PolicyEvalError(f"{self.path} has no column called {' or '.join(fewest_missing)}. {RESTORE}")
        raise PolicyEvalError(
            f"{self.path} has no header with evaluation, role and the other columns, "
            f"between commas, semicolons or tabs. {RESTORE}"
        )

    def _index_columns(self, header: CsvRow) -> dict[str, int]:
        columns = {}
        for index, cell in enumerate(header.cells):
            name = _column_name(cell)
            if name in columns:
                raise PolicyEvalError(f"{self.path} has two columns called {name!r}. {RESTORE}")
            if name:
                columns[name] = index
        return columns

    def _split(self, text: str, delimiter: str) -> Iterator[CsvRow]:
        """Yield the rows that are not empty."""
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        line_number = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield CsvRow(line_number, cells)
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise self.error(CsvRow(line_number, ()), f"it is not CSV ({error})") from None

    def _find_decimal_mark(self, delimiter: str) -> str:
        """Return the decimal mark that fits the most cells.

        Means are checked against report.json, so a wrong choice cannot go unnoticed.
        """
        columns = [name for name in self._columns if name in _NUMERIC_COLUMNS]
        columns += self.columns("metric:").values()
        words = {self.word(row, column) for row in self.rows for column in columns}

        def cells_that_fit(mark: str) -> int:
            return sum(bool(_NUMBER_PATTERNS[mark].fullmatch(word)) for word in words)

        # The first mark wins a tie. Files with semicolons usually have decimal commas.
        marks = ",." if delimiter == ";" else ".,"
        return max(marks, key=cells_that_fit)


def _column_name(cell: str) -> str:
    """Normalise a header's cell. What follows a colon is a user's name, and keeps its spelling."""
    kind, colon, name = cell.partition(":")
    return kind.strip().lower().replace(" ", "_") + colon + name
