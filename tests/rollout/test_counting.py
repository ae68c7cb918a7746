"""Each episode counts once, with its own steps, reward and ending."""

import gymnasium
import numpy as np
import pytest
from toys import Counter, Slider, survives

from pytest_policyeval import GymTask, PolicyEvalError, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def judged(task, policy="noop", episodes=1, **options):
    """What a rule can read, by running it as one."""
    return lambda rule: evaluate(policy, task, rules=[rule], episodes=episodes, **options)


class EvenFail(Counter):
    def outcome(self, action):
        return 1.0, self.episode_seed % 2 == 0 and self.t == 2, self.t == 50, {}


class EvenFailBatched(Slider):
    time_limit = 5.0

    def reset(self, sim):
        self.even = np.array([seed % 2 == 0 for seed in sim.seeds])

    def endings(self, sim):
        return {"fell": self.even & (sim.step == 2)}


@pytest.mark.parametrize("task", [GymTask(EvenFail), EvenFailBatched()])
@pytest.mark.parametrize("batch", [1, 3, 20, 64])
def test_short_episodes_do_not_count_more_often(task, batch):
    result = evaluate("noop", task, rules=[survives], episodes=20, batch=batch)
    assert (result.success.count, result.success.n) == (10, 20)
    assert [(row.number, row.steps) for row in result.episodes] == [(n, 50 if n % 2 else 2) for n in range(20)]


class PaysLater(Counter):
    def outcome(self, action):
        return (-1.0 if self.t <= 3 else 100.0), self.episode_seed == 0 and self.t == 3, self.t == 6, {}


class PaysLaterBatched(Slider):
    time_limit = 0.6

    def reward(self, sim):
        return -1.0 if sim.step <= 3 else 100.0

    def endings(self, sim):
        return {"done": (np.arange(sim.batch) == 0) & (sim.step >= 3)}


@pytest.mark.parametrize("task", [GymTask(PaysLater), PaysLaterBatched()])
def test_an_ended_episode_earns_nothing_more(task):
    rows = evaluate("noop", task, episodes=2).episodes
    assert [(row.total_reward, row.steps) for row in rows] == [(-3, 3), (297, 6)]


class ResetsItself(Counter):
    def reset(self, **keywords):
        self.position = 0.0
        return super().reset(**keywords)

    def outcome(self, action):
        self.position += 0.25
        if self.position < 1:
            return 0.0, False, False, {"position": self.position}
        final = {"position": self.position}
        self.reset(seed=99)
        return 0.0, True, False, {"position": 0.0, "final_info": final}


def test_a_rule_sees_the_last_state_of_an_environment_that_resets_itself():
    def rule(episode):
        assert episode.final["slider"] == episode.info["position"] == 1
        assert episode.trace["position"].tolist() == [0.25, 0.5, 0.75, 1]

    task = GymTask(ResetsItself, signals=lambda env, info: {"slider": env.position})
    assert judged(task)(rule).success.count == 1


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda e: e.info["is_success"], "no info key 'is_success'. It has: 't'"),
        (lambda e: e.final["heigth"], "no signal 'heigth'. It has: 't'"),
        (lambda e: e.trace["heigth"], "no signal 'heigth'. It has: 't'"),
        (lambda e: e.ended_by("fell"), "no ending 'fell'. It has: 'terminated', 'time limit'"),
        (lambda e: e.check("a", np.array([True, True])), "use episode.always"),
        (lambda e: e.check("a", np.array([True])), "use episode.always"),
        (lambda e: e.check("a", None), "needs True or False, not None"),
        (lambda e: e.check("a", float("nan")), "needs True or False, not nan"),
        (lambda e: e.check("a", 0.37), "Write a comparison"),
        (lambda e: e.check("a", "no"), "needs True or False"),
        (lambda e: e.check(True, "a"), "needs True or False"),
        (lambda e: e.always("a", []), "one or more steps"),
        (lambda e: e.always("a", e.trace["t"]), "Write a comparison"),
        (lambda e: e.eventually("a", True), "one or more steps"),
        (lambda e: e.duration, "Give GymTask a dt"),
        (lambda e: e.mj_data, "no MjData"),
        (lambda e: pytest.fail("timed out"), "timed out"),
        (lambda e: pytest.skip("no"), "Skipped"),
        (lambda e: exit(0), "SystemExit"),
    ],
)
def test_a_broken_rule_is_an_error_and_not_a_miss(read, message):
    def rule(episode):
        read(episode)

    with pytest.raises(PolicyEvalError, match=message):
        judged(GymTask(Counter))(rule)


@pytest.mark.parametrize("value", [False, True, 0])
def test_a_rule_may_not_return_its_verdict(value):
    with pytest.raises(PolicyEvalError, match=r"Write episode\.check"):
        judged(Slider())(lambda episode: value)


def test_a_rule_whose_body_never_runs_is_refused():
    async def rule(episode):
        raise AssertionError

    with pytest.raises(PolicyEvalError, match="never ran"):
        judged(Slider())(rule)


def test_a_policy_that_raises_in_most_episodes_gives_no_result():
    def policy(observation):
        if observation[0, 0] % 10:
            raise ConnectionError("the server is gone")
        return np.zeros((1, 1))

    with pytest.raises(
        PolicyEvalError, match=r"the baseline policy broke at step 1 of episodes 1 to 1.*server is gone"
    ):
        evaluate("noop", GymTask(Counter), rules=[survives], compare=policy, episodes=10, batch=1)


def test_every_check_is_counted_and_optional_ones_do_not_decide():
    def checks(episode):
        episode.check("even", episode.number % 2 == 0)
        episode.check("small", episode.number < 6)
        episode.check("nine", episode.number == 9, required=False)

    def asserts(episode):
        episode.check("always", True)
        assert episode.number != 2

    result = evaluate("noop", Slider(), rules=[checks, asserts], episodes=10)
    assert [row.number for row in result.episodes if row.success] == [0, 4]
    counts = {name: (rate.count, rate.n) for name, rate in result.checks.items()}
    assert counts == {"even": (5, 10), "small": (6, 10), "nine": (1, 10), "always": (10, 10), "asserts": (9, 10)}


def test_a_check_made_twice_must_hold_both_times():
    def rule(episode):
        episode.check("same", False)
        episode.check("same", True)

    result = judged(Slider())(rule)
    assert (result.success.count, result.checks["same"].count) == (0, 0)


def test_always_notes_the_step_at_which_it_first_failed():
    def rule(episode):
        episode.always("early", episode.trace["t"] < 4)
        episode.eventually("late", episode.trace["t"] == 5)

    (row,) = judged(GymTask(Counter))(rule).episodes
    assert (row.checks, row.notes) == ({"early": False, "late": True}, (("early", "first failed at step 4 of 5"),))


def test_a_condition_on_the_last_step_beats_the_time_limit():
    class Late(Slider):
        def endings(self, sim):
            last = np.full(sim.batch, sim.step == 10)
            return {"never": last & False, "fell": last, "slipped": last}

    def rule(episode):
        assert (episode.ending, episode.survived, episode.duration) == ("fell", False, 1.0)
        assert [episode.ended_by(name) for name in ("never", "fell", "slipped")] == [False, True, True]

    assert judged(Late())(rule).success.count == 1


@pytest.mark.parametrize(
    ("task", "ending", "steps"),
    [
        (GymTask(Counter), "time limit", 5),
        (GymTask(Counter, max_steps=3), "time limit", 3),
        (GymTask(Counter, max_steps=9), "cut short", 5),
        (GymTask(lambda: gymnasium.wrappers.TimeLimit(Counter(), 9)), "cut short", 5),
        (GymTask(Counter, endings=lambda env, info: {"two": env.t == 2}), "two", 2),
        (GymTask(lambda: gymnasium.wrappers.MaxAndSkipObservation(gymnasium.make("Pendulum-v1"), 4)), "time limit", 50),
        (GymTask("Pendulum-v1", max_steps=230), "time limit", 230),
    ],
)
def test_how_a_gymnasium_episode_ends(task, ending, steps):
    (row,) = evaluate("noop", task, episodes=1).episodes
    assert (row.ending, row.steps) == (ending, steps)


def test_without_a_rule_there_is_no_success():
    result = evaluate("noop", Slider(), episodes=3)
    assert [row.success for row in result.episodes] == [None] * 3
    with pytest.raises(PolicyEvalError, match="no success rule"):
        result.require_success(0)


def test_a_signal_that_the_last_step_lacks_is_not_a_success():
    class Crashes(Counter):
        def outcome(self, action):
            return 0.0, self.t == 3, False, {"crashed": True} if self.t == 3 else {"is_success": False}

    def rule(episode):
        assert episode.final["is_success"]

    with pytest.raises(PolicyEvalError, match=r"no signal 'is_success'\. It has: 'crashed'"):
        judged(GymTask(Crashes))(rule)
