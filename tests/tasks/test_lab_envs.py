"""What mjlab's and Isaac Lab's environments share, on a stand-in. tests/libraries has the real ones."""

from contextlib import closing
from functools import partial

import gymnasium
import pytest
import torch
from harness import SUPPORT
from isaac_stand_in import DirectRLEnv, ManagerBasedRLEnv, RslRlVecEnvWrapper, event, lab

from pytest_policyeval import PolicyEvalError, TensorTask, evaluate, load_policy

pytestmark = pytest.mark.filterwarnings("ignore:Isaac Lab shows the positions")

CONTEXT = ManagerBasedRLEnv.context
ROWS = 8


@pytest.fixture(autouse=True)
def closes_its_environments():
    CONTEXT.env, CONTEXT.made = None, 0
    yield
    assert CONTEXT.env is None


def creeps(observation):
    return observation["policy"] * 0.1


def survives(episode):
    assert episode.survived


def plain_loop(factory, seed):
    with closing(factory(ROWS, seed, "cpu")) as env:
        core = env.unwrapped
        core.seed(seed)
        observation, _ = env.reset()
        totals, steps, episodes = torch.zeros(ROWS, dtype=torch.float64), 0, {}
        while len(episodes) < ROWS:
            observation, reward, *_ = env.step(creeps(observation))
            totals, steps = totals + reward, steps + 1
            for row in core.reset_buf.nonzero()[:, 0].tolist():
                episodes.setdefault(row, (steps, float(totals[row]), not core.reset_terminated[row]))
    return [episodes[row] for row in range(ROWS)]


def outcomes(evaluation):
    return [(row.steps, row.total_reward, row.success) for row in evaluation.episodes]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(("kind", "ending"), [(ManagerBasedRLEnv, "fell"), (DirectRLEnv, "terminated")])
@pytest.mark.parametrize(
    "wrapper",
    [lambda env: env, gymnasium.wrappers.OrderEnforcing, partial(RslRlVecEnvWrapper, clip_actions=0.05)],
    ids=["bare", "gymnasium", "rsl_rl"],
)
def test_episodes_equal_a_plain_loop(kind, ending, wrapper, reuse):
    factory = lab(kind, wrapper, noise=0.05)
    # The last batch is not full, and the rows that do not count draw from the same generator.
    evaluation = evaluate(creeps, TensorTask(factory, reuse=reuse), rules=[survives], episodes=13, batch=8, clip=False)
    assert outcomes(evaluation) == (plain_loop(factory, 0) + plain_loop(factory, 8))[:13]
    assert {row.ending for row in evaluation.episodes} == {ending, "time limit"}


def test_isaac_labs_first_reset_starts_no_episode():
    class FirstIsEasy(ManagerBasedRLEnv):
        def reset(self, **options):
            is_first = "obs_buf" not in vars(self)
            super().reset()
            self.x += 0 if is_first else 1
            self.obs_buf = self._observe()
            return self.obs_buf, {}

    assert [row.ending for row in evaluate("noop", TensorTask(lab(FirstIsEasy)), episodes=2).episodes] == ["fell"] * 2


def test_a_policy_that_draws_does_not_change_the_noise():
    def draws(observation):
        torch.rand(5)
        return creeps(observation)

    factory = lab(noise=0.05)
    assert outcomes(evaluate(draws, TensorTask(factory), rules=[survives], episodes=ROWS, batch=ROWS)) == plain_loop(
        factory, 0
    )


def test_every_term_that_held_is_an_ending():
    def ended_by_all(episode):
        assert [episode.ended_by(name) for name in ("fell", "flew", "terminated", "time limit")] == [1, 1, 1, 0]

    evaluation = evaluate(lambda groups: groups["policy"] + 9, TensorTask(lab()), rules=[ended_by_all], episodes=2)
    assert [(row.success, row.ending) for row in evaluation.episodes] == [(True, "fell")] * 2
    with pytest.raises(PolicyEvalError, match=r"no ending 'time_out'\. It has: 'fell', 'flew'"):
        evaluate("noop", TensorTask(lab()), rules=[lambda episode: episode.ended_by("time_out")], episodes=2)


def test_the_time_limit_of_gymnasium_make():
    factory = lab(wrapper=partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3))
    evaluation = evaluate("noop", TensorTask(factory), episodes=2)
    assert [(row.steps, row.ending) for row in evaluation.episodes] == [(3, "time limit")] * 2


@pytest.mark.parametrize("kind", [ManagerBasedRLEnv, DirectRLEnv])
def test_callbacks_see_the_state_before_the_reset(kind):
    def ends_beyond_the_edge(episode):
        assert (episode.final["x"] > 1) == episode.ended_by("terminated")
        assert episode.trace["x"].tolist() == episode.trace["seen"].tolist()
        assert episode.trace["x"].sum() == pytest.approx(episode.total_reward)

    task = TensorTask(
        lab(kind, compute_final_obs=True),
        measure=lambda env: {"x": env.x},
        signals=lambda observation, info: {"seen": observation["policy"][:, 0]},
        margins=lambda observation, info: 1 - info["x"],
    )
    evaluation = evaluate(creeps, task, rules=[ends_beyond_the_edge], episodes=ROWS)
    assert evaluation.checks["ends_beyond_the_edge"].count == ROWS
    assert [row.safe for row in evaluation.episodes] == [row.ending == "time limit" for row in evaluation.episodes]
    assert 0 < evaluation.safe.count < ROWS


@pytest.mark.parametrize("speed", [torch.nan, 1e11])
def test_a_diverged_state_is_a_problem_though_the_reset_hides_it(speed):
    class Diverges(ManagerBasedRLEnv):
        def step(self, action):
            if self.common_step_counter == 9:
                self.speed[1] = speed
            return super().step(action)

    with pytest.warns(UserWarning, match="huge or non-finite position or velocity"):
        evaluation = evaluate("noop", TensorTask(lab(Diverges)), rules=[survives], episodes=3)
    assert [row.ending for row in evaluation.episodes] == ["time limit", "simulation problem", "time limit"]


def test_staggered_episodes_get_their_whole_time():
    class Staggered(DirectRLEnv):
        def _reset_idx(self, env_ids):
            super()._reset_idx(env_ids)
            if len(env_ids) == self.num_envs:
                self.episode_length_buf[:] = torch.arange(self.num_envs)

    with pytest.warns(UserWarning, match="random episode_length_buf"):
        evaluation = evaluate("noop", TensorTask(lab(Staggered)), episodes=4)
    assert [row.steps for row in evaluation.episodes] == [10] * 4


def test_a_reused_environment_counts_its_steps_from_where_it_was_made():
    def advanced(num_envs, seed, device):
        env = lab()(num_envs, seed, device)
        env.common_step_counter = 500
        return env

    def counts_from_501(episode):
        assert episode.trace["counter"][0] == 501

    task = TensorTask(advanced, reuse=True, measure=lambda env: {"counter": env.x * 0 + env.common_step_counter})
    evaluation = evaluate(creeps, task, rules=[counts_from_501], compare="noop", episodes=6, batch=2)
    assert (evaluation.success.count, evaluation.baseline.success.count, CONTEXT.made) == (6, 6, 1)


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (TensorTask(lab()), "Contacts that its physics engine dropped go unnoticed"),
        (TensorTask(lab(curriculum=["terrain"])), r"curriculum \('terrain'\) starts every batch at step 0"),
        (TensorTask(lab(events={"mass": event("startup")}), reuse=True), r"startup events \('mass'\) ran once"),
    ],
)
def test_notices(task, text):
    with pytest.warns(UserWarning, match=text):
        evaluate("noop", task, episodes=2)


class Repeats(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class SkrlWrapper(gymnasium.Wrapper):
    __module__ = "skrl.envs.wrappers.torch.isaaclab_envs"


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (TensorTask(lab(curriculum=["terrain"]), reuse=True), "would carry one checkpoint's progress"),
        (TensorTask(lab(events={"push": event("interval", is_global_time=True)}), reuse=True), "run on.*'push'"),
        (TensorTask(lab(events={"gains": event("reset", min_step_count_between_reset=9)}), reuse=True), "'gains'"),
        (TensorTask(lab(), margins=lambda observation, info: 0), "Set cfg.compute_final_obs = True"),
        (TensorTask(lab(max_episode_length=10**9)), "Give TensorTask a max_steps"),
        (TensorTask(lab(wrapper=Repeats)), "computed the rewards 2 times"),
        (TensorTask(lab(wrapper=SkrlWrapper)), "only rsl_rl's can stay"),
        (TensorTask(lambda num_envs, seed, device: lab()(5, seed, device)), "asked for 64 environments, and made 5"),
        (TensorTask(lab(), measure=lambda env: {"x": env.x.mean()}), r"'x' has shape \(\), but needs one for each"),
    ],
)
def test_refusals(task, text):
    with pytest.raises(PolicyEvalError, match=text):
        evaluate("noop", task, episodes=2)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_leak_is_proven_with_one_environment_at_a_time(reuse):
    resets = []

    class Leaks(ManagerBasedRLEnv):
        def reset(self, **options):
            memory = vars(self).setdefault("resets", []) if reuse else resets
            memory.append(None)
            super().reset()
            self.x -= len(memory)
            return self._observe(), {}

    with pytest.raises(PolicyEvalError, match="the spot check found"):
        evaluate(creeps, TensorTask(lab(Leaks), reuse=reuse), episodes=4, batch=2)


def test_opening_a_task_in_a_running_batch_is_refused():
    def opens_another(observation):
        load_policy("noop", TensorTask(lab()))
        return creeps(observation)

    with pytest.raises(PolicyEvalError, match="allows only one in a process"):
        evaluate(opens_another, TensorTask(lab()), episodes=2)


def test_several_evaluations_with_verify_and_recordings(project):
    project.write("isaac_stand_in.py", (SUPPORT / "isaac_stand_in.py").read_text())
    project.write(
        "test_lab.py",
        """
        import pytest
        from isaac_stand_in import DirectRLEnv, lab
        from pytest_policyeval import TensorTask, load_policy

        tasks = {"new": TensorTask(lab(noise=0.05)), "reused": TensorTask(lab(DirectRLEnv, noise=0.05), reuse=True)}

        def creeps(observation):
            return observation["policy"] * 0.1

        pytestmark = pytest.mark.policyeval(task=tasks, policy=creeps, compare="noop", episodes=16, batch=8)

        @pytest.mark.success_rule
        def test_falls(episode):
            load_policy("noop", tasks["new"])
            assert episode.ended_by("terminated")
        """,
    )
    run = project.run("--policy-verify", "--policy-record=3")
    assert run.code == 0
    for evaluation in project.report()["evaluations"]:
        assert [notice["kind"] for notice in evaluation["notices"]] == ["physics not checked"]
    assert len(list(project.results.rglob("*.mcap"))) >= 6


def test_margins_are_refused_where_a_wrapper_would_miss_the_last_observation():
    class InCentimetres(gymnasium.ObservationWrapper):
        def observation(self, groups):
            return {name: 100 * values for name, values in groups.items()}

    factory = lab(wrapper=InCentimetres, compute_final_obs=True)
    with pytest.raises(PolicyEvalError, match="a wrapper changes the observations"):
        evaluate("noop", TensorTask(factory, margins=lambda groups, info: 100 - groups["policy"][:, 0]), batch=2)
    assert len(evaluate("noop", TensorTask(factory), episodes=2, batch=2).episodes) == 2


def test_a_wrappers_info_action_space_seed_and_numpy_arrays_are_kept():
    class InPercent(gymnasium.Wrapper):
        single_action_space = gymnasium.spaces.Box(-5, 5, (1,))

        def reset(self, *, seed=None, options=None):
            self.seed = seed
            return self.env.reset()[0]["policy"].numpy(), {}

        def step(self, action):
            groups, *numbers, _ = self.env.step(torch.as_tensor(action) / 100)
            info = {"asked": action[:, 0], "seed": torch.full((len(action),), self.seed)}
            return groups["policy"].numpy(), *(each.numpy() for each in numbers), info

    def reads_info(episode):
        assert (episode.info["asked"], episode.info["seed"]) == (-5, episode.seed // 2 * 2)

    task = TensorTask(lab(wrapper=InPercent))
    result = evaluate(lambda x: 0 * x - 30, task, episodes=4, batch=2, rules=reads_info, clip=True)
    assert result.success.count == 4


def test_a_time_out_before_the_time_limit_has_not_survived():
    class LeavesTheTerrain(ManagerBasedRLEnv):
        def _rewards(self):
            self.reset_time_outs[0] = self.episode_length_buf[0] == 3
            return super()._rewards()

    result = evaluate("noop", TensorTask(lab(LeavesTheTerrain)), episodes=2, batch=2, rules=survives)
    assert [(row.ending, row.success) for row in result.episodes] == [("cut short", False), ("time limit", True)]


def test_a_subclass_may_have_methods_of_its_own_with_the_new_arguments_names():
    class Own(TensorTask):
        def _measure(self, observation, info):
            raise AssertionError

        _reuse = _measure

    assert len(evaluate("noop", Own(lab()), episodes=4, batch=2, spot_check=False).episodes) == 4
    assert CONTEXT.made == 3
