"""Reads and checks a cases file, and gives a case the form that it has there."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.base.validation import ACTION_MODES, ENGINES, MAX_BATCH, MAX_SEED, is_number, whole_number
from pytest_policyeval.schema.conditions.base import Condition, Value

from .case import MAX_NAME_LENGTH, NAME, PinnedCase, Place

VERSION = 1
MAX_CASES = 1_000
MAX_SEEDS = 1_024
_REQUIRED = ("name", "evaluation", "seeds")
# Each of these is text, or is left out.
_SETTINGS = ("adversary", "actions", "engine", "failed_by")
_FIELDS = (*_REQUIRED, "note", "known", "conditions", "must_succeed", "batch", "drawn", "start", *_SETTINGS)
_SHOWN_CHARACTERS = 60


class _Object(dict[str, Any]):
    """A JSON object that remembers the keys that it was given twice. The last would win in silence."""

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def as_json(case: PinnedCase) -> dict[str, Any]:
    """Return a case as its file holds it, with what people read first."""
    fields = {
        "name": case.name,
        "evaluation": case.evaluation,
        "note": case.note,
        "known": case.known,
        "conditions": dict(case.conditions),
        "must_succeed": case.must_succeed,
        "seeds": list(case.seeds),
        "batch": case.place._asdict(),
    }
    fields |= {key: getattr(case, key) for key in _SETTINGS if getattr(case, key) is not None}
    if case.drawn:
        fields["drawn"] = list(case.drawn)
    return fields | {"start": dict(case.start)}


def cases_path(given: object, folder: Path) -> Path:
    """Return the file that `cases=` names. A relative path starts from `folder`."""
    if not isinstance(given, str | os.PathLike):
        raise PolicyEvalError(f'cases must be the path of a file, as in cases="falls.json", not {given!r}.')
    return folder / Path(given).expanduser()


def read_document(path: Path) -> dict[str, Any]:
    """Return the content of a cases file, of which only the outline is checked."""
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_Object)
    except FileNotFoundError:
        raise PolicyEvalError(
            f"there is no cases file {path}. Write it with policyeval pin, or correct its name."
        ) from None
    except OSError as error:
        raise PolicyEvalError(f"the cases file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PolicyEvalError(f"the cases file {path} is not in UTF-8. Save it in that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise PolicyEvalError(f"the cases file {path} is not valid JSON: {error}.") from None
    if not isinstance(document, _Object) or not isinstance(document.get("cases"), list):
        raise PolicyEvalError(f'{path} is no cases file. That has the form {{"cases_version": 1, "cases": [...]}}.')
    version = document.get("cases_version")
    if type(version) is not int or version != VERSION:
        raise PolicyEvalError(
            f'in {path}, "cases_version" must be {VERSION}, not {_shown(version)}. A later version needs a later '
            "release of pytest-policyeval."
        )
    try:
        _object(document, "the file", ("cases_version", "cases"))
    except PolicyEvalError as error:
        raise PolicyEvalError(f"in {path}, {error}") from None
    return document


def cases_in(entries: Sequence[Any], path: Path) -> list[PinnedCase]:
    """Check the entries of a cases file, and return them as cases."""
    if len(entries) > MAX_CASES:
        raise PolicyEvalError(f"{path} has {len(entries):,} cases, and the most is {MAX_CASES:,}. Remove some.")
    cases: dict[str, PinnedCase] = {}
    for position, entry in enumerate(entries, 1):
        which = f"case {position}"
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            which = f"the case {_shown(entry['name'])}"
        try:
            case = _case(entry)
            if case.name in cases:
                raise PolicyEvalError('"name" is that of an earlier case. Give each its own.')
        except PolicyEvalError as error:
            raise PolicyEvalError(f"in {which} of {path}, {error}") from None
        cases[case.name] = case
    return list(cases.values())


def read_cases(path: Path, declared: Mapping[str, Mapping[str, Condition]]) -> list[PinnedCase]:
    """Return the cases of a file. `declared` has the conditions of each evaluation that they may belong to."""
    cases = []
    for case in cases_in(read_document(path)["cases"], path):
        try:
            cases.append(_fitted(case, declared))
        except PolicyEvalError as error:
            raise PolicyEvalError(f"in the case {_shown(case.name)} of {path}, {error}") from None
    return cases


def _fitted(case: PinnedCase, declared: Mapping[str, Mapping[str, Condition]]) -> PinnedCase:
    """Return the case with each value in its condition's own type."""
    if case.evaluation not in declared:
        raise PolicyEvalError(
            f'"evaluation" is {_shown(case.evaluation)}, which is none of {choices(declared)}. Correct it, add its '
            "split to the marker's splits, or move the case to the file of its own evaluation."
        )
    conditions = declared[case.evaluation]
    for key, names in (("conditions", case.conditions), ("drawn", case.drawn)):
        for name in names:
            if name not in conditions:
                raise PolicyEvalError(
                    f'"{key}" has {_shown(name)}, which {case.evaluation} does not declare. '
                    f"It has: {choices(conditions)}."
                )
    values = {name: conditions[name].checked(value, f'"conditions": {name}') for name, value in case.conditions.items()}
    return replace(case, conditions=values)


def _case(entry: Any) -> PinnedCase:
    fields = _object(entry, "it", _FIELDS)
    for key in _REQUIRED:
        if key not in fields:
            raise PolicyEvalError(f'"{key}" is missing.')

    def field(key: str, default: Any, is_valid: Callable[[Any], object], expected: str) -> Any:
        value = fields.get(key, default)
        if not is_valid(value):
            raise PolicyEvalError(f'"{key}" must be {expected}, not {_shown(value)}.')
        return value

    seeds = _seeds(field("seeds", None, lambda value: isinstance(value, list), "a list of whole numbers"))
    # A case that says nothing about its batch runs each seed alone, as the episode of that number.
    place = Place(number=seeds[0], width=1, row=0, rows=1)
    if "batch" in fields:
        place = _place(fields["batch"])
    name_rule = f"up to {MAX_NAME_LENGTH} of the characters A-Z a-z 0-9 _ . - and start with neither of the last two"
    return PinnedCase(
        name=field("name", None, lambda value: _is_text(value) and NAME.fullmatch(value), name_rule),
        evaluation=field("evaluation", None, _is_text, "text"),
        conditions=_values(fields.get("conditions", {}), "conditions", allow_text=True),
        seeds=seeds,
        place=place,
        must_succeed=field("must_succeed", 1.0, _is_share, "a share above 0 and at most 1, such as 0.9"),
        known=field("known", False, lambda value: isinstance(value, bool), "true or false, without quotes"),
        note=field("note", "", _is_text, "text"),
        drawn=tuple(field("drawn", [], _is_list_of_text, "a list of the names of conditions")),
        start={name: float(value) for name, value in _values(fields.get("start", {}), "start").items()},
        adversary=field("adversary", None, _is_text_or_none, "a reference, as text"),
        actions=field("actions", None, lambda value: value in (None, *ACTION_MODES), " or ".join(ACTION_MODES)),
        engine=field("engine", None, lambda value: value in (None, *ENGINES), " or ".join(ENGINES)),
        failed_by=field("failed_by", None, _is_text_or_none, "text"),
    )


def _object(value: Any, what: str, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """Return a JSON object that has no key twice, and with `keys`, no others."""
    if not isinstance(value, dict):
        raise PolicyEvalError(f"{what} must be an object in braces, not {_shown(value)}.")
    if isinstance(value, _Object) and value.repeated:
        raise PolicyEvalError(f"{what} has {_shown(value.repeated[0])} twice. Keep one.")
    for key in value:
        if keys is not None and key not in keys:
            near = get_close_matches(key.lower(), keys, 1)
            cure = f'Did you mean "{near[0]}"?' if near else f"The fields are {', '.join(keys)}."
            raise PolicyEvalError(f"{what} has the unknown field {_shown(key)}. {cure}")
    return value


def _values(given: Any, key: str, *, allow_text: bool = False) -> dict[str, Value]:
    values = _object(given, f'"{key}"')
    for name, value in values.items():
        # A whole number too large for a float would overflow in isfinite.
        is_finite = is_number(value) and abs(value) < 1e308 and math.isfinite(value)
        if not (is_finite or (allow_text and _is_text(value))):
            raise PolicyEvalError(f'"{key}": {name} must be a finite number, not {_shown(value)}.')
    return dict(values)


def _seeds(given: list[Any]) -> tuple[int, ...]:
    whole_number(len(given), 'the length of "seeds"', 1, MAX_SEEDS)
    seeds = tuple(whole_number(seed, 'each of "seeds"', 0, MAX_SEED) for seed in given)
    for seed, count in Counter(seeds).items():
        if count > 1:
            raise PolicyEvalError(f'"seeds" has {seed} twice. Keep one.')
    return seeds


def _place(given: Any) -> Place:
    fields = _object(given, '"batch"', Place._fields)
    width = whole_number(fields.get("width"), '"batch": width', 1, MAX_BATCH)
    return Place(
        number=whole_number(fields.get("number"), '"batch": number', 0, MAX_SEED // width),
        width=width,
        row=whole_number(fields.get("row"), '"batch": row', 0, width - 1),
        rows=whole_number(fields.get("rows"), '"batch": rows', 1, width),
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_text_or_none(value: Any) -> bool:
    return value is None or _is_text(value)


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_share(value: Any) -> bool:
    return is_number(value) and 0 < value <= 1


def _shown(value: Any) -> str:
    """Return a value as the file spells it, cut short."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _SHOWN_CHARACTERS:
        return f"{text[:_SHOWN_CHARACTERS]}..."
    return text
