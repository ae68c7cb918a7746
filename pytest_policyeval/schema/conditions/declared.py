"""Checks the conditions that a marker or `evaluate()` declares, and the values that a run fixes."""

from collections.abc import Collection, Iterable, Mapping

from pytest_policyeval.base.errors import PolicyEvalError, choices

from .base import Condition, Value

MAX_CONDITIONS = 100
_EXAMPLE = 'conditions={"push": vary.Push("trunk", 0, 60)}'


def conditions_by_task(declared: object, tasks: Collection[str]) -> dict[str, dict[str, Condition]]:
    """Return each task's conditions, from one dict for all of them or a dict of such dicts by task name."""
    if declared is None:
        declared = {}
    if not isinstance(declared, Mapping):
        raise PolicyEvalError(f"conditions must be a dict by name, as in {_EXAMPLE}, not {declared!r}.")
    if not declared or not all(isinstance(inner, Mapping) for inner in declared.values()):
        return dict.fromkeys(tasks, _checked(declared))
    if set(declared) != set(tasks):
        raise PolicyEvalError(
            f"conditions are for {choices(declared)}, but the tasks are {choices(tasks)}. "
            "Give {} to a task that has none."
        )
    return {task: _checked(declared[task]) for task in tasks}


def _checked(conditions: Mapping[object, object]) -> dict[str, Condition]:
    if len(conditions) > MAX_CONDITIONS:
        raise PolicyEvalError(f"there are {len(conditions):,} conditions, and the most is {MAX_CONDITIONS}.")
    checked = {}
    for name, condition in conditions.items():
        # --policy-set takes NAME=VALUE.
        if not isinstance(name, str) or not name or name != name.strip() or "=" in name or not name.isprintable():
            raise PolicyEvalError(f"a condition's name must be text with no = and no space at its ends, not {name!r}.")
        if not isinstance(condition, Condition):
            raise PolicyEvalError(f"the condition {name!r} is {condition!r}. Make it with vary, as in {_EXAMPLE}.")
        checked[name] = condition
    return checked


def typed_values(texts: Iterable[str], flag: str) -> dict[str, str]:
    """Split each NAME=VALUE that was typed after a flag."""
    typed: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals and value):
            raise PolicyEvalError(f"{flag} takes NAME=VALUE, as in {flag}=push=40, not {text!r}.")
        if typed.setdefault(name, value) != value:
            raise PolicyEvalError(f"{flag} gives {name} two values, {typed[name]} and {value}. Give it one.")
    return typed


def fixed_values(given: Mapping[str, object], conditions: Mapping[str, Condition], source: str) -> dict[str, Value]:
    """Return those of the given values that are for these conditions. Text is read as if it were typed."""
    fixed = {}
    for name, condition in conditions.items():
        if name not in given:
            continue
        value = given[name]
        if isinstance(value, str):
            fixed[name] = condition.parse(value, f"{name} in {source}")
        else:
            fixed[name] = condition.checked(value, f"{name} in {source}")
    return fixed


def refuse_unknown_names(names: Iterable[str], declared: Iterable[Mapping[str, Condition]], source: str) -> None:
    """Raise for a name that is no condition of any evaluation."""
    known = {name: None for conditions in declared for name in conditions}
    for name in names:
        if name not in known:
            raise PolicyEvalError(f"{source} names {name!r}, which is no condition. The run has: {choices(known)}.")
