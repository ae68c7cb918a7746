"""Reads the termination, curriculum and event terms of an mjlab or Isaac Lab environment.

Isaac Lab's direct environments have only an event manager, and that only if their config has events.
"""

from collections.abc import Mapping
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, choices
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS, TERMINATED
from pytest_policyeval.schema.setup import Notice

# The modes of the events that run only once, as the environment is made.
_STARTUP_MODES = ("prestartup", "startup")


def termination_terms(core: Any) -> tuple[str, ...]:
    """Return the names of the termination terms that are not time-outs."""
    manager = getattr(core, "termination_manager", None)
    if manager is None:
        return ()
    names = tuple(name for name in manager.active_terms if not manager.get_term_cfg(name).time_out)
    for name in names:
        if name in (*BUILT_IN_ENDINGS, TERMINATED):
            raise PolicyEvalError(f"the termination term {name!r} has the name of a built-in ending. Rename it.")
    return names


def refuse_lasting_terms(core: Any) -> None:
    """Raise if a term keeps state through a reset, so that an environment cannot serve a second batch."""
    if curriculum := _curriculum_terms(core):
        raise PolicyEvalError(
            f"with reuse=True, the curriculum ({choices(curriculum)}) would carry one checkpoint's progress into the "
            "episodes of the next. Remove its terms from the config, or leave out reuse=True."
        )
    names = [name for names in _event_terms(core).values() for name in names]
    if timed := [name for name in names if _outlasts_reset(core.event_manager.get_term_cfg(name))]:
        raise PolicyEvalError(
            f"with reuse=True, the timers of these events would run on from batch to batch: {choices(timed)}. Give "
            "them timers that start over at each reset, or leave out reuse=True."
        )


def manager_notices(core: Any, is_reused: bool) -> list[Notice]:
    """Return notices of the terms that make episodes easier, or more alike, than a reader would expect."""
    notices = []
    if curriculum := _curriculum_terms(core):
        text = (
            f"The curriculum ({choices(curriculum)}) starts every batch at step {core.common_step_counter:,}, whatever "
            "a checkpoint had reached, so episodes may be easier than at the end of training. To choose the "
            "difficulty, remove its terms from the config and set what they would change."
        )
        notices.append(Notice("curriculum", text))
    events = _event_terms(core)
    startup = [name for mode in _STARTUP_MODES for name in events.get(mode, ())]
    if is_reused and startup:
        text = (
            f"With reuse=True, the startup events ({choices(startup)}) ran once, so a row has the same draw in every "
            "batch. Intervals over several batches hold for those draws only. Run all episodes in one batch, or leave "
            "out reuse=True."
        )
        notices.append(Notice("startup events", text))
    return notices


def _curriculum_terms(core: Any) -> list[str]:
    manager = getattr(core, "curriculum_manager", None)
    if manager is None:
        return []
    return list(manager.active_terms)


def _event_terms(core: Any) -> Mapping[str, list[str]]:
    """Return the names of the event terms, by mode."""
    manager = getattr(core, "event_manager", None)
    if manager is None:
        return {}
    return dict(manager.active_terms)


def _outlasts_reset(event: Any) -> bool:
    if event.mode == "interval":
        # Only Isaac Lab has the second setting.
        return bool(event.is_global_time or not getattr(event, "resample_interval_on_reset", True))
    return bool(event.mode == "reset" and event.min_step_count_between_reset)
