import pytest
from toys import RULE


def with_gates(project, gates):
    project.write("test_eval.py", RULE, gates)


def test_the_main_job(project):
    with_gates(
        project,
        """
        def test_good_enough(evaluation):
            evaluation.require_success(0.87)
            assert (evaluation.name, evaluation.checks["forward"].count) == ("Slider", 87)
            assert evaluation.baseline.success.count == 70
            assert evaluation.compare().improved == tuple(range(70, 87))

        def test_better(evaluation):
            evaluation.require_better()
            evaluation.require_not_worse()

        def test_unrelated():
            pass
        """,
    )
    run = project.run("--policy=toys:solves_87", "--compare=toys:solves_70", "-v")
    assert run.code == 0
    assert run.says("87 of 100: 87%, likely 79 to 93%", "better than the baseline: +17 points", "90 passed, 13 missed")
    assert run.says("test_moves[episode-86] PASSED", "test_moves[episode-87] MISSED")
    sections = ["RESULT", "WHAT WAS TESTED", "WENT WRONG", "NEXT"]
    assert [line for line in run.output.splitlines() if line in sections] == sections
    assert project.report()["passed"]
    gates = project.evaluation()["gates"]
    assert [(gate["name"], gate["status"]) for gate in gates] == [
        ("test_better", "passed"),
        ("test_good_enough", "passed"),
    ]


@pytest.mark.parametrize(
    ("gate", "policy", "message"),
    [
        ("require_success(0.88)", 87, "87 of 100 (87%, likely 79 to 93%); the gate is 88%. Look at episodes"),
        (
            "require_not_worse()",
            70,
            "is worse than toys:solves_85: 70 successes against 85, in 100 episodes, -15 points",
        ),
        ("require_better()", 87, "is not clearly better than"),
    ],
)
def test_a_failed_gate_exits_with_1_and_a_valid_report(project, gate, policy, message):
    with_gates(project, f"def test_gate(evaluation): evaluation.{gate}")
    run = project.run(f"--policy=toys:solves_{policy}", "--compare=toys:solves_85")
    assert run.code == 1
    assert run.says(message)
    assert not project.report()["passed"]
    assert project.evaluation()["gates"][0]["status"] == "failed"


def test_no_clear_difference_passes_and_is_not_called_equal(project):
    with_gates(project, "")
    run = project.run("--policy=toys:solves_85", "--compare=toys:solves_87", "--fail-if-worse")
    assert run.code == 0
    assert run.says("no clear difference from the baseline", "not the same as equal. A drop of up to 8 points")


@pytest.mark.parametrize(("rate", "code"), [("0.87", 0), ("87%", 0), ("87.1%", 1), ("1", 1), ("0", 0)])
def test_require_success_as_a_flag(project, rate, code):
    with_gates(project, "")
    assert project.run("--policy=toys:solves_87", f"--require-success={rate}").code == code


@pytest.mark.parametrize("selection", [("-k", "nothing_has_this_name"), ("-k", "episode-3"), ("-m", "not policyeval")])
def test_selection_cannot_drop_a_flags_gate(project, selection):
    with_gates(project, "")
    assert project.run("--policy=toys:solves_70", "--require-success=0.9", *selection).code == 1
    assert project.evaluation()["result"]["succeeded"] == 70


def test_last_failed_keeps_both_the_rules_and_the_flags_gates(project):
    with_gates(project, "def test_gate(evaluation): evaluation.require_success(0.8)")
    assert project.run("--policy=toys:solves_70").code == 1
    run = project.run("--policy=toys:solves_85", "--lf", "--require-success=0.9")
    assert run.code == 1
    assert run.says("1 failed, 1 passed", "85 of 100")


def test_xfail_on_the_module_does_not_excuse_a_flags_gate(project):
    with_gates(project, "pytestmark = [pytestmark, pytest.mark.xfail]")
    assert project.run("--policy=toys:solves_70", "--require-success=0.9").code == 1


def test_a_flags_gate_that_was_skipped_is_not_a_pass(project):
    with_gates(project, "pytestmark = [pytestmark, pytest.mark.skipif(True, reason='no robot')]")
    run = project.run("--policy=toys:solves_100", "--require-success=0.9")
    assert run.code == 2
    assert run.says("require-success of Slider was asked for, but was skipped")


@pytest.mark.parametrize("workers", [(), ("-n", "2")])
def test_a_failed_gate_is_1_under_exitfirst(project, workers):
    with_gates(project, "def test_gate(evaluation): evaluation.require_success(0.9)")
    run = project.run("--policy=toys:solves_70", "--compare=toys:solves_87", "--fail-if-worse", "-x", *workers)
    assert run.code == 1
    assert project.evaluation()["result"]["succeeded"] == 70


def test_an_optional_comparison_skips_without_dropping_the_gates_after_it(project):
    with_gates(
        project,
        """
        def test_alone(evaluation):
            evaluation.require_not_worse(optional=True)

        def test_followed(evaluation):
            evaluation.require_better(optional=True)
            evaluation.require_success(0.9)
        """,
    )
    assert project.run("--policy=toys:solves_70").code == 1
    assert [gate["status"] for gate in project.evaluation()["gates"]] == ["skipped", "failed"]


@pytest.mark.parametrize(
    ("gate", "flags", "message"),
    [
        ("require_not_worse()", [], "has no baseline"),
        ("require_not_worse()", ["--compare=toys:solves_0", "--episodes=5"], "5 episodes can never show a difference"),
        ("require_not_worse()", ["--compare=noop", "--policy=toys:solves_0"], "neither checkpoint succeeded"),
        ("require_success(90)", [], "a rate from 0 to 1"),
        ("checks['forwards']", [], "no check 'forwards'. It has: 'lasted', 'forward'"),
    ],
)
def test_a_gate_that_cannot_decide_is_an_error(project, gate, flags, message):
    with_gates(project, f"def test_gate(evaluation): evaluation.{gate}")
    run = project.run("--policy=toys:solves_70", *flags)
    assert (run.code, project.has_report()) == (2, False)
    assert run.says(message)


def test_one_hopeless_task_among_others_does_not_void_the_comparison(project):
    with_gates(
        project,
        """
        class Stuck(Slider):
            def act(self, sim, action): pass

        pytestmark = pytest.mark.policyeval(task={"hard": Stuck(), "easy": Slider()}, episodes=10)
        """,
    )
    assert project.run("--policy=toys:solves_70", "--compare=noop", "--fail-if-worse").code == 0
    assert [(e["name"], e["result"]["succeeded"]) for e in project.report()["evaluations"]] == [
        ("hard", 0),
        ("easy", 10),
    ]
