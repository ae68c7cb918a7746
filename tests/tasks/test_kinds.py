"""The table from a kind of task to its simulation, and what stamps need of each kind."""

from contextlib import closing

import pytest

from pytest_policyeval import GymTask
from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.tasks import open as opening
from pytest_policyeval.tasks.fingerprint.parts import fingerprint
from pytest_policyeval.tasks.leak_cures import cures_for
from pytest_policyeval.tasks.protocol import Cures, SimulationOptions, Task, TaskKind


class Pendulum(Task):
    name = "pendulum"
    _may_have_margins = False


class WithinLimit(GymTask):
    def __init__(self):
        self.limit = 2.0
        super().__init__("CartPole-v1", margins=lambda env, info: self.limit - abs(env.state[0]))


def test_a_new_kind_needs_only_an_entry_in_the_table(monkeypatch):
    def open_pendulum(task, options):
        return opening.open_simulation(GymTask("Pendulum-v1"), options)

    cures = Cures("Seed it.", "Clear it.")
    kind = TaskKind(Pendulum, open_pendulum, bounds_from_env=False, env_per_row=False, rows_run_alone=True, cures=cures)
    monkeypatch.setattr(opening, "KINDS", (*opening.KINDS, kind))
    with closing(opening.open_simulation(Pendulum(), SimulationOptions())) as simulation:
        assert simulation.setup.source == "Pendulum-v1"
        assert not simulation.setup.bounds_from_env
    assert cures_for(Pendulum()).seed == "Seed it."


def test_a_task_of_no_known_kind_is_refused():
    with pytest.raises(PolicyEvalError, match=r"Pendulum has no simulation.*MujocoTask, GymTask, TensorTask"):
        opening.open_simulation(Pendulum(), SimulationOptions())


def test_the_stamp_of_a_subclass_whose_callback_refers_to_self_does_not_change():
    with closing(opening.open_simulation(WithinLimit(), SimulationOptions())) as simulation:
        assert fingerprint(simulation.parts)["parameters"]["self"] == "#a842a9fc06a3b5f6"
