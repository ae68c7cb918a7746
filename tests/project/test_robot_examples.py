import math
import runpy
import shutil

import pytest
from harness import ROOT


def run_example(project, name):
    shutil.copytree(ROOT / "examples" / name, project.path, dirs_exist_ok=True)
    assert project.run().code == 0
    evaluations = project.report()["evaluations"]
    for evaluation in evaluations:
        assert evaluation["baseline"]["succeeded"] == 0
        assert (evaluation["comparison"]["verdict"], evaluation["notices"]) == ("better", [])
    return evaluations


def metrics(project, role, **cells):
    """Those of each episode that has these cells in episodes.csv, of which there must be some."""
    rows = [row for row in project.rows() if row.items() >= {"role": role, **cells}.items()]
    assert rows
    return [
        {name.removeprefix("metric:"): float(cell) for name, cell in row.items() if name.startswith("metric:") and cell}
        for row in rows
    ]


def test_pushing(project):
    evaluations = run_example(project, "pushing")
    solved = {evaluation["split"]: evaluation["result"]["succeeded"] for evaluation in evaluations}
    assert solved["extrapolation"] + 5 < min(solved["nominal"], solved["interpolation"])

    sliding_friction = 0.3 * 0.2 * 9.81
    successes = metrics(project, "policy", success="true")
    for episode in successes:
        assert (episode["progress"], episode["safety_events"]) == (1, 0)
        # The paddle starts 34 cm or more from the goal and ends within 5 cm of it, at up to 0.2 m/s on each axis.
        assert 0.29 < episode["path_length_m"] < 0.2 * math.sqrt(2) * episode["execution_time_s"]
        assert episode["execution_speed"] == pytest.approx(3 * 60 / episode["execution_time_s"])
        # Up to four contacts share the load, and the motors give 10 N.
        assert sliding_friction / 4 < episode["max_contact_force_n"] < 10
        assert episode["smoothness_sparc"] < -1
        assert episode["avg_jerk"] > 0
        assert episode["final_distance_m"] < 0.015
    # With no safety event, only a vetoed motion keeps a success from being excellent.
    assert {episode["excellent"] for episode in successes} == {0, 1}

    for episode in metrics(project, "policy", **{"check:left the glass alone": "false"}):
        assert (episode["safety_events"], episode["safe_failure"]) == (1, 0)
    for episode in metrics(project, "baseline"):
        assert (episode["progress"], episode["max_contact_force_n"], episode["safe_failure"]) == (0, 0, 1)
        assert episode["path_length_m"] == pytest.approx(0, abs=1e-6)


def test_navigation(project):
    run_example(project, "navigation")
    for episode in metrics(project, "policy", success="true"):
        assert (episode["arrived"], episode["collisions"]) == (1, 0)
        # The goal's edge is 3.85 m away or more, and the wheels' rims move at up to 1 m/s.
        assert 3.85 < episode["path_length_m"] < episode["time_to_target_s"]
        assert 1 <= episode["path_ratio"] < 1.25
        assert episode["spl"] == pytest.approx(1 / episode["path_ratio"])
        assert episode["soft_spl"] == pytest.approx(episode["spl"])
        assert 0 <= episode["excess_turning_rad_per_m"] < 1
    for episode in metrics(project, "baseline"):
        assert (episode["arrived"], episode["spl"], episode["collisions"]) == (0, 0, 0)
        assert not {"time_to_target_s", "excess_turning_rad_per_m"} & episode.keys()


def test_a_rover_that_ignores_the_pillars_collides(project):
    shutil.copytree(ROOT / "examples/navigation", project.path, dirs_exist_ok=True)
    project.write(
        "blind.py",
        """
        from navigation import skirt_pillars

        def head_for_the_goal(observation):
            return skirt_pillars({name: values[:, :1] for name, values in observation.items()})
        """,
    )
    assert project.run("--policy=blind:head_for_the_goal").code == 1
    for episode in metrics(project, "policy", **{"check:touched nothing": "false"}):
        assert episode["collisions"] >= 1
        assert episode["spl"] == 0


@pytest.mark.parametrize(
    ("centres", "length", "turning"),
    [
        ([(0, 1.5)], 4, 0),
        # Two tangents at 30 degrees, and an arc of 60.
        ([(0, 0)], 2 * math.sqrt(3) + math.pi / 3, math.pi / 2),
    ],
)
def test_the_shortest_path_is_the_one_worked_by_hand(centres, length, turning):
    shortest_path = runpy.run_path(ROOT / "examples/navigation/shortest_path.py")["shortest_path"]
    assert shortest_path((-2, 0), 0, (2, 0), centres, 1) == pytest.approx((length, turning))
