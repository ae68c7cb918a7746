"""Checks the names of conditions in flags and ini settings against those that the collected markers declare."""

from collections.abc import Mapping, Sequence

from pytest_policyeval.plugin.options import Settings
from pytest_policyeval.run.asked_gates import refuse_search_without_conditions
from pytest_policyeval.schema.conditions.base import Condition
from pytest_policyeval.schema.conditions.declared import refuse_unknown_names, typed_values

_Declared = Sequence[Mapping[str, Condition]]


def refuse_unknown_flags(settings: Settings, declared: _Declared) -> None:
    """Raise if a flag asks for a condition that no evaluation has."""
    if "set" in settings.flags:
        refuse_unknown_names(typed_values(settings.flags["set"], "--policy-set"), declared, "--policy-set")
    if "sweep" in settings.flags:
        refuse_unknown_names([each.name for each in settings.sweeps], declared, "--policy-sweep")
    if "search" in settings.flags:
        refuse_search_without_conditions(declared, "--policy-search")


def unused_settings(settings: Settings, declared: _Declared) -> tuple[tuple[str, str], ...]:
    """Return (setting, name) for each name in an ini setting that no evaluation has.

    That is no error: a setting is a default for the whole project, of which this run may have collected a part.
    """
    known = {name for conditions in declared for name in conditions}
    named = [("policyeval_set", name) for name in settings.fixed]
    named += [("policyeval_sweep", sweep.name) for sweep in settings.sweeps]
    return tuple((setting, name) for setting, name in named if name not in known)
