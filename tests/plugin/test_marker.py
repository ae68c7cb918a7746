import pytest
from toys import RULE


def succeeded(project):
    return {each["name"]: each["result"]["succeeded"] for each in project.report()["evaluations"]}


def test_with_no_policy_the_tests_skip_and_say_why(project):
    project.write("test_eval.py", RULE, "def test_gate(evaluation): assert False\ndef test_other(): pass")
    run = project.run()
    assert (run.code, project.results.exists()) == (0, False)
    assert run.says("1 passed, 101 skipped", "no policy to evaluate: run with --policy")


def test_selecting_one_rule_does_not_change_what_success_means(project):
    project.write(
        "test_eval.py",
        RULE,
        """
        class TestMore:
            @pytest.mark.success_rule
            def test_odd(self, episode):
                assert episode.number % 2

            def test_gate(self, evaluation):
                pass
        """,
    )
    for selection in (["-k", "test_moves"], ["test_eval.py::TestMore::test_gate"], ["test_eval.py::test_moves"]):
        assert project.run("--policy=toys:solves_70", *selection).code == 0
        assert succeeded(project) == {"Slider": 35}


def test_the_most_derived_marker_wins_and_a_marked_class_has_only_its_own_rules(project):
    project.write(
        "test_eval.py",
        RULE,
        """
        @pytest.mark.policyeval(task=Slider(), episodes=10)
        class TestBase:
            limit = 3

            @pytest.mark.success_rule
            def test_early(self, episode):
                episode.check("early", episode.number < self.limit)

        @pytest.mark.policyeval(task={"derived": Slider()}, episodes=20)
        class TestDerived(TestBase):
            limit = 15
        """,
    )
    assert project.run("--policy=toys:solves_0", "--require-success=0").code == 0
    assert succeeded(project) == {"test_eval.Slider": 0, "TestBase.Slider": 3, "derived": 15}


def test_tasks_and_rules_take_module_fixtures(project):
    project.write(
        "test_eval.py",
        """
        import pytest
        from toys import Slider
        from pytest_policyeval import from_fixture

        pytestmark = pytest.mark.policyeval(task=from_fixture("rail"), episodes=10)

        @pytest.fixture(scope="module")
        def rail(tmp_path_factory):
            return Slider()

        @pytest.fixture(scope="session")
        def limit():
            return 4

        @pytest.mark.success_rule
        def test_early(episode, limit):
            assert episode.number < limit

        def test_gate(evaluation):
            evaluation.require_success(0.4)
        """,
    )
    assert project.run("--policy=noop", "-k", "gate").code == 0
    assert succeeded(project) == {"rail": 4}


def test_a_flag_beats_the_marker_which_beats_the_ini_file(project):
    project.write("pytest.ini", "[pytest]\npolicyeval_episodes = 7\npolicyeval_batch = 5\npolicyeval_policy = noop")
    project.write("evals/mine.py", "from toys import solves_100")
    project.write("conftest.py", "")
    project.write("evals/test_eval.py", RULE.replace("episodes=100", "episodes=8, policy='mine:solves_100'"))

    def tested(*flags):
        assert project.run(*flags).code == 0
        each = project.evaluation()
        return each["planned"], each["tested"]["batch"], each["result"]["checkpoint"]["reference"]

    assert tested() == (8, 5, "mine:solves_100")
    assert tested("--episodes=9", "--policy-batch=2", "--policy=random") == (9, 2, "random")


def test_a_gate_in_the_ini_file_applies_to_evaluations_and_leaves_other_runs_alone(project):
    project.write("pytest.ini", "[pytest]\npolicyeval_require_success = 90%")
    project.write("test_eval.py", RULE, "def test_other(): pass")
    assert project.run("--policy=toys:solves_87").code == 1
    assert project.run().code == 0


def test_several_tasks_have_their_own_ids_and_policies(project):
    project.write("test_eval.py", RULE, "pytestmark = pytest.mark.policyeval(task={'70': Slider(), '85': Slider()})")
    run = project.run("--policy=toys:solves_{task}", "-v")
    assert run.says("test_moves[70-episode-80] MISSED", "test_moves[85-episode-80] PASSED")
    assert succeeded(project) == {"70": 70, "85": 85}


def test_above_1000_episodes_items_are_ranges_and_one_can_still_be_replayed(project):
    project.write("test_eval.py", RULE)
    run = project.run("--policy=toys:solves_70", "--episodes=2001", "--policy-batch=500", "-v")
    assert run.says("test_moves[episodes-0-499] MISSED", "test_moves[episodes-2000-2000] PASSED", "141 of 2,001")
    replay = project.run("test_eval.py::test_moves[episode-1500]", "--policy=toys:solves_70", "--episodes=2001")
    assert replay.code == 1
    assert replay.says("episode 1500 missed 'forward'")


EXTRA_RULE = "@pytest.mark.success_rule\ndef test_rule(episode{}): pass\n"
FIXTURE = "@pytest.fixture({})\ndef limit(): return 1\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pytestmark = pytest.mark.policyeval(Slider())", "keywords only"),
        ("pytestmark = pytest.mark.policyeval(task=Slider(), episode=5)", "no keyword 'episode'"),
        ("pytestmark = pytest.mark.policyeval(task=Slider(), episodes=0)", "episodes must be a whole number"),
        ("pytestmark = pytest.mark.policyeval()", "task must be a MujocoTask"),
        ("pytestmark = [pytestmark, pytestmark]", "two policyeval markers"),
        ("del pytestmark", "a success rule with no task"),
        ("@pytestmark\ndef test_gate(evaluation): pass", "goes on a module"),
        ("def test_unmarked(episode): pass", "Mark this test with @pytest.mark.success_rule"),
        ("@pytest.mark.success_rule\ndef test_rule(): pass", "must take an argument named episode"),
        ("@pytest.mark.success_rule\ndef upright(episode): pass", "Rename it test_upright"),
        ("@pytest.mark.skip\n" + EXTRA_RULE.format(""), "is marked skip"),
        ("@pytest.mark.xfail\n" + EXTRA_RULE.format(""), "is marked xfail"),
        ("@pytest.mark.parametrize('x', [1])\n" + EXTRA_RULE.format(", x"), "is marked parametrize"),
        (FIXTURE.format("") + EXTRA_RULE.format(", limit"), "made anew for each test"),
        (FIXTURE.format("scope='module', params=[1]") + EXTRA_RULE.format(", limit"), "parametrized by limit"),
        (EXTRA_RULE.format(", limit"), "no such fixture"),
        (
            FIXTURE.format("scope='module'")
            + EXTRA_RULE.format(", limit")
            + "class TestOwn:\n    @pytest.fixture\n    def limit(self): return 2\n"
            + "    def test_gate(self, evaluation): pass",
            "defines the fixture limit",
        ),
    ],
)
def test_a_marker_or_rule_that_could_mislead_is_refused(project, source, message):
    project.write("test_eval.py", RULE, source)
    run = project.run("--policy=noop")
    assert (run.code, project.has_report()) == (2, False)
    assert run.says(message)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "class Rules:\n    @pytest.mark.success_rule\n    def test_no(self, episode): assert False",
            "Rename it TestRules",
        ),
        ("def test_unmarked(episode): assert False", "takes episode but is not a rule"),
        ("def hide(f): return lambda episode: f(episode)\n@hide\n" + EXTRA_RULE.format(""), "functools.wraps"),
        (
            "class TestOwn:\n    @pytest.fixture(autouse=True)\n    def strict(self): self.limit = 100\n"
            "    @pytest.mark.success_rule\n    def test_long(self, episode): pass",
            "strict prepares self",
        ),
    ],
)
def test_a_rule_that_would_not_count_is_refused_whatever_is_selected(project, source, message):
    project.write("test_eval.py", RULE, source, "def test_gate(evaluation): pass")
    run = project.run("test_eval.py::test_gate", "--policy=noop")
    assert run.code == 2
    assert run.says(message)


def test_files_outside_the_rootdir_keep_their_own_results(project):
    project.write("ci/pytest.ini", "[pytest]\npythonpath = ..")
    for folder, rule in (("a", RULE), ("b", RULE.replace("> 0", "< 0"))):
        project.write(f"{folder}/__init__.py", "")
        project.write(f"{folder}/test_eval.py", rule)
    assert project.run("a", "b", "-c", "ci/pytest.ini", "--policy=toys:solves_87", "--require-success=0.5").code == 1
    assert succeeded(project) == {"a/test_eval.py.Slider": 87, "b/test_eval.py.Slider": 13}


def test_a_module_of_the_same_name_never_stands_in_for_the_policys(project):
    project.write("conftest.py", "")
    for folder, count in (("a", 0), ("b", 100)):
        project.write(f"{folder}/mine.py", f"from toys import solves_{count} as act")
        project.write(f"{folder}/test_{folder}.py", RULE.replace("episodes=100", "policy='mine:act'"))
    run = project.run("a", "b")
    assert run.code == 2
    assert run.says("mine is already imported from", "Rename one of them")
