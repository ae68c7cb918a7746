"""Chooses the best checkpoint by successive halving."""

import math
from typing import NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.results.result import Result
from pytest_policyeval.schema.choices import BY_REWARD, BY_SUCCESS, Selection

from .contest import Contest, successes_in

_USUAL_FIRST_SEEDS = 64
_FEWEST_FIRST_SEEDS = 2


class _Round(NamedTuple):
    entrants: int
    # As a multiple of the first round's.
    seeds: int


class _Totals(NamedTuple):
    """Totals over the same seeds. As tuples, better ones are greater."""

    successes: int = 0
    # The reward of an episode with a simulation problem means nothing.
    without_problem: int = 0
    reward: float = 0.0

    def plus(self, result: Result) -> "_Totals":
        rewards = [row.total_reward for row in result.rows if not row.problem]
        return _Totals(
            successes=self.successes + successes_in(result),
            without_problem=self.without_problem + len(rewards),
            reward=self.reward + math.fsum(rewards),
        )


def select(contest: Contest, budget: int | None) -> tuple[int, Selection]:
    """Return the best entrant's place, and the record of the choice. Of equal ones, the later wins."""
    left = list(range(len(contest.entrants)))
    rounds = _rounds(len(left))
    first_seeds = _first_seeds(contest, rounds, budget)
    totals = dict.fromkeys(left, _Totals())
    first: dict[int, Result] = {}
    for each in rounds:
        results = contest.run(sorted(left), each.seeds * first_seeds)
        first = first or results
        for entrant, result in results.items():
            totals[entrant] = totals[entrant].plus(result)
        left.sort(key=lambda entrant: (totals[entrant], entrant), reverse=True)
        left = left[: math.ceil(len(left) / 2)]
    (winner,) = left
    selection = Selection(
        chosen=contest.entrants[winner].reference,
        by=BY_REWARD if first[winner].success is None else BY_SUCCESS,
        candidates=tuple(contest.candidate(entrant, result) for entrant, result in first.items()),
        episodes=contest.episodes,
        first_episodes=len(first[winner].rows),
    )
    return winner, selection


def _rounds(entrants: int) -> list[_Round]:
    """Return the rounds. Each keeps the better half, and doubles the seeds that those have had."""
    rounds: list[_Round] = []
    while entrants > 1:
        rounds.append(_Round(entrants, seeds=sum(each.seeds for each in rounds) or 1))
        entrants = math.ceil(entrants / 2)
    return rounds


def _first_seeds(contest: Contest, rounds: list[_Round], budget: int | None) -> int:
    if budget is None:
        return _USUAL_FIRST_SEEDS
    for_each_seed = sum(contest.cost(*each) for each in rounds)
    if budget < for_each_seed * _FEWEST_FIRST_SEEDS:
        raise PolicyEvalError(
            f"a budget of {budget:,} episodes is too small to choose among {len(contest.entrants):,} checkpoints. The "
            f"least is {for_each_seed * _FEWEST_FIRST_SEEDS:,}, and the usual {for_each_seed * _USUAL_FIRST_SEEDS:,}."
        )
    return budget // for_each_seed
