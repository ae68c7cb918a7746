"""Runs episodes that never end early, and tapes them so that the physics alone can replay them."""

from typing import Any, NamedTuple

from pytest_policyeval import evaluate

WIDTH = 64


def ours(network, task, width=WIDTH, episodes=None, **options):
    rows = evaluate(network, task, episodes=episodes or width, batch=width, **options).episodes
    assert {row.ending for row in rows} == {"time limit"}, "an episode ended early"
    return sum(row.steps for row in rows)


class Tape(NamedTuple):
    """How one batch started, and its controls at each step."""

    qpos: Any
    qvel: Any
    controls: list


def tapes_of(network, task, **options):
    """Run our episodes, and return the tape of each batch."""
    tapes = []

    def copy(sim, values):
        return sim.xp.asarray(values, copy=True)

    class Taped(type(task)):
        def act(self, sim, action):
            if sim.step == 0:
                tapes.append(Tape(copy(sim, sim.qpos), copy(sim, sim.qvel), []))
            tapes[-1].controls.append(copy(sim, action))
            super().act(sim, action)

    # The spot check's replays would be taped too.
    ours(network, Taped(), spot_check=False, **options)
    return tapes
