"""This module notes why each row ended, in few operations and without waiting for the device."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_policyeval.arrays.trees import Mask
from pytest_policyeval.schema.episode_result import BUILT_IN_ENDINGS, SIMULATION_PROBLEM


class _Causes(NamedTuple):
    """These are the problems and the endings that are checked together."""

    problems: tuple[str, ...]
    endings: tuple[str, ...]


class NewlyEnded(NamedTuple):
    """These are the live rows that have a problem, and those that end for any cause. None stands for no row."""

    failed: Tensor | None
    ended: Tensor | None


class RowEnding(NamedTuple):
    held: tuple[str, ...]
    problem: str | None


class DeviceEndings:
    """This keeps the endings and the problems of one batch.

    A row ends only once. So all causes can be kept as they are, and ranked on the host afterwards.
    """

    def __init__(self) -> None:
        # The rows in which each cause held as they ended, with the axes (causes, rows).
        self._held: dict[_Causes, Tensor] = {}

    def note(self, problems: Mapping[str, Tensor | None], endings: Mapping[str, Tensor], live: Tensor) -> NewlyEnded:
        """Keep the causes that hold in live rows. Of several problems, the first is reported."""
        possible = {text: rows for text, rows in problems.items() if rows is not None}
        masks = [*possible.values(), *endings.values()]
        if not masks:
            return NewlyEnded(None, None)
        if len(masks) == 1:
            ended = masks[0] & live
            held = ended[None]
        else:
            held = torch.stack(masks) & live
            ended = held.any(dim=0)
        causes = _Causes(tuple(possible), tuple(endings))
        if causes in self._held:
            self._held[causes] = self._held[causes] | held
        else:
            self._held[causes] = held
        if not possible:
            return NewlyEnded(None, ended)
        if not endings:
            return NewlyEnded(ended, ended)
        return NewlyEnded(held[: len(possible)].any(dim=0), ended)

    def of_row(self, row: int) -> RowEnding:
        """Return why a row ended. Call this only after every row has ended."""
        for causes, held in self._on_host.items():
            indices = held[:, row].nonzero()[0].tolist()
            if not indices:
                continue
            if indices[0] < len(causes.problems):
                return RowEnding((SIMULATION_PROBLEM,), causes.problems[indices[0]])
            names = {causes.endings[index - len(causes.problems)] for index in indices}
            return RowEnding(tuple(name for name in self._ranked_endings if name in names), None)
        return RowEnding((), None)

    @cached_property
    def _on_host(self) -> dict[_Causes, Mask]:
        return {causes: held.numpy(force=True) for causes, held in self._held.items()}

    @cached_property
    def _ranked_endings(self) -> list[str]:
        names = dict.fromkeys(name for causes in self._held for name in causes.endings)
        # An ending that a task first names late would otherwise come after the time limit.
        return sorted(names, key=lambda name: name in BUILT_IN_ENDINGS)
