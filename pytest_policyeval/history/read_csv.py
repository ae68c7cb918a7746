"""Reading an episodes.csv back, also after a spreadsheet has saved it."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pytest_policyeval.base.errors import PolicyEvalError

RESTORE = "Restore the file as policyeval wrote it, or run the evaluation again."

_NEEDED = ("evaluation", "role", "episode", "seed", "success", "steps", "total_reward", "problem", "start", "digest")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
# A spreadsheet writes booleans in its own language.
_TRUE = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda", "истина")
_FALSE = ("false", "0", "no", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "ложь")
_BOOLEANS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
# Decimal mark -> what may then stand between thousands.
_GROUPING = {".": r"[,\s'\u2019]", ",": r"[.\s'\u2019]"}
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}({between}\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, between in _GROUPING.items()
}


class Names:
    """Finds the name that a cell stands for, whether the apostrophe before it was kept or dropped."""

    def __init__(self, names: Iterable[str], *, escaped: bool) -> None:
        """`escaped` says whether policyeval writes an apostrophe before such a name where it looks like a formula."""
        # A later entry wins, so the most literal spelling comes last.
        written = {name: name.encode(errors="backslashreplace").decode() for name in names}
        self._loose = {_loosely(text): name for name, text in written.items()}
        self._exact = {text: name for name, text in written.items()}
        if escaped:
            self._exact |= {"'" + text: name for name, text in written.items()}
            self._exact |= {text: name for name, text in written.items() if text[:1] != "'"}

    def find(self, cell: str) -> str | None:
        return self._exact[cell] if cell in self._exact else self._loose.get(_loosely(cell))


def _loosely(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).strip().lstrip("'").split()).casefold()


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    cells: Sequence[str]


class Sheet:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._decode(path.read_bytes())
        # The csv module refuses a cell of over 131,072 characters, which a name may have.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        delimiter, header = self._find_header(text)
        self._width = len(header.cells)
        self._columns: dict[str, int] = {}
        for index, cell in enumerate(header.cells):
            name = _column_name(cell)
            if name and self._columns.setdefault(name, index) != index:
                raise PolicyEvalError(f"{path} has two columns called {name!r}. {RESTORE}")
        self.lines = [line for line in self._split(text, delimiter) if line.number > header.number]
        for line in self.lines:
            if "".join(line.cells[self._width :]).strip():
                raise self.error(line, f"it has {len(line.cells)} cells, and the header has {self._width}")
        self._mark = self._decimal_mark(delimiter)

    def columns(self, prefix: str) -> dict[str, str]:
        """The columns that start with `prefix`, by the rest of their name."""
        return {name.removeprefix(prefix): name for name in self._columns if name.startswith(prefix)}

    def text(self, line: Line, column: str) -> str:
        # Some spreadsheets leave out a row's last cells where they are empty.
        index = self._columns[column]
        return line.cells[index] if index < len(line.cells) else ""

    def word(self, line: Line, column: str) -> str:
        return self.text(line, column).strip().removeprefix("'").lower()

    def boolean(self, line: Line, column: str) -> bool | None:
        word = self.word(line, column)
        if word and word not in _BOOLEANS:
            raise self.error(line, f"{column} is {self.text(line, column)!r:.60}, not true or false")
        return _BOOLEANS.get(word)

    def number(self, line: Line, column: str) -> float | None:
        word = self.word(line, column).replace("\N{MINUS SIGN}", "-")
        if not word:
            return None
        if word in _BOOLEANS:
            return float(_BOOLEANS[word])
        if _NUMBERS[self._mark].fullmatch(word):
            value = float(re.sub(_GROUPING[self._mark], "", word).replace(",", "."))
            if math.isfinite(value):
                return value
        raise self.error(
            line,
            f"{column} is {self.text(line, column)!r:.60}, not a number with the decimal mark {self._mark!r} "
            "that the rest of the file has. A spreadsheet may have reformatted it",
        )

    def whole(self, line: Line, column: str) -> int:
        value = self.number(line, column)
        if value is None or not value.is_integer():
            raise self.error(line, f"{column} is {self.text(line, column)!r:.60}, not a whole number")
        return int(value)

    def error(self, line: Line, what: str) -> PolicyEvalError:
        return PolicyEvalError(f"{self.path}, line {line.number}: {what}. {RESTORE}")

    def _decode(self, content: bytes) -> str:
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise PolicyEvalError(f"{self.path} is a spreadsheet's workbook, not text. Save it as CSV.")
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif b"\0" in content[:2]:
            encoding = "utf-16-le" if content[0] else "utf-16-be"
        else:
            encoding = "utf-8"
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            if encoding != "utf-8":
                raise PolicyEvalError(f"{self.path} starts as UTF-16, but is cut short or damaged. {RESTORE}") from None
            # A wrong guess can only spoil names, and those are checked against report.json.
            text = content.decode("cp1252", errors="replace")
        return text.lstrip("\ufeff").rstrip("\x1a")

    def _find_header(self, text: str) -> tuple[str, Line]:
        """A title, or Excel's `sep=;`, may stand above it."""
        fewest = list(_NEEDED)
        for delimiter in _DELIMITERS:
            # A quoted name may hold line breaks, so the header is a record and not a line of text.
            for line in islice(self._split(text, delimiter), _HEADER_WITHIN_ROWS):
                names = set(map(_column_name, line.cells))
                missing = [name for name in _NEEDED if name not in names]
                if not missing:
                    return delimiter, line
                fewest = min(fewest, missing, key=len)
        if not text.strip():
            raise PolicyEvalError(f"{self.path} is empty. {RESTORE}")
        if len(fewest) < len(_NEEDED):
            raise PolicyEvalError(f"{self.path} has no column called {' or '.join(fewest)}. {RESTORE}")
        raise PolicyEvalError(
            f"{self.path} has no header with evaluation, role and the other columns, "
            f"between commas, semicolons or tabs. {RESTORE}"
        )

    def _split(self, text: str, delimiter: str) -> Iterator[Line]:
        """The rows that are not empty, each with the line on which it starts."""
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        number = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield Line(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            raise self.error(Line(number, ()), f"it is not CSV ({error})") from None

    def _decimal_mark(self, delimiter: str) -> str:
        """The one that fits most cells. Means are checked against report.json, so a wrong choice cannot pass."""
        columns = [name for name in self._columns if name in ("total_reward", "duration_s", "steps", "seed")]
        columns += self.columns("metric:").values()
        words = {self.word(line, column) for line in self.lines for column in columns}
        marks = ",." if delimiter == ";" else ".,"
        return max(marks, key=lambda mark: sum(bool(_NUMBERS[mark].fullmatch(word)) for word in words))


def _column_name(cell: str) -> str:
    """What follows a colon is a user's name, and keeps its spelling."""
    kind, colon, name = cell.partition(":")
    return kind.strip().lower().replace(" ", "_") + colon + name
