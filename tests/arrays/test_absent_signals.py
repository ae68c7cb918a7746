"""A signal that some steps lack is never read as true or false there."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from mcap.reader import make_reader
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate
from pytest_policyeval.arrays.partial_trace import partial_trace

EVEN = [seed % 2 == 0 for seed in range(10)]
CURE = r"'is_success' is absent on some steps.*episode\.final\['is_success'\].*nan_to_num"


class LastStep(Counter):
    """Says on its last step whether it succeeded, which it does for even seeds."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed or 0)

    def outcome(self, action):
        info = {"is_success": self.episode_seed % 2 == 0} if self.t == 4 else {}
        return 0.0, self.t == 4, False, info


class NoneUntilLast(LastStep):
    def outcome(self, action):
        *values, info = super().outcome(action)
        return *values, {"is_success": info.get("is_success")}


def vector(env, **keywords):
    return TensorTask(lambda num_envs, seed, device: SyncVectorEnv([env] * num_envs), **keywords)


TASKS = {
    "info": GymTask(LastStep),
    "None in info": GymTask(NoneUntilLast),
    "None from signals": GymTask(LastStep, signals=lambda env, info: {"is_success": info.get("is_success")}),
    "vector": vector(LastStep),
    "None in a vector": vector(NoneUntilLast),
}


def verdicts(read, task=TASKS["info"]):
    def rule(episode):
        assert read(episode.trace["is_success"])

    return [row.success for row in evaluate("noop", task, rules=rule, episodes=10, batch=5).episodes]


@pytest.mark.parametrize("task", TASKS)
def test_in_every_kind_of_task(task):
    for read in (lambda trace: trace.any(), lambda trace: trace.max() > 0, lambda trace: (trace > 0).all()):
        with pytest.raises(PolicyEvalError, match=CURE):
            verdicts(read, TASKS[task])
    assert verdicts(lambda trace: trace[~np.isnan(trace)].all(), TASKS[task]) == EVEN


@pytest.mark.parametrize(
    "expression",
    [
        "np.any(t)",
        "any(t)",
        "any(t.tolist())",
        "max(t) > 0",
        "t[0]",
        "t[:1]",
        "t[0] < 1",
        "(t < 1)[0]",
        "t.sum() > 0",
        "t.mean() > 0",
        "np.median(t) > 0",
        "np.linalg.norm(t) > 0",
        "t.argmax() == 3",
        "t.astype(bool).any()",
        "t.astype(int).sum() != 0",
        "np.count_nonzero(t)",
        "len(t.nonzero()[0])",
        "np.where(t, 1, 0).any()",
        "(t != 0).any()",
        "(~(t > 0)).any()",
        "(abs(t - 1) < 0.5)[::-1].all()",
        "(t > 0).min()",
        "t.copy()[1:].any()",
        "np.cumsum(t)[-1] > 0",
        "(np.stack([t, t], axis=1) > 0).all(axis=1).all()",
        "(np.linalg.norm(np.stack([t, t], axis=1), axis=1) > 0).all()",
    ],
)
def test_a_reading_that_depends_on_the_absent_steps_is_an_error(expression):
    with pytest.raises(PolicyEvalError, match=CURE):
        verdicts(eval(f"lambda t: {expression}"))


@pytest.mark.parametrize(
    "expression",
    [
        "t[-1]",
        "t[-1:].all()",
        "(t == 1).any()",
        "any(step == 1 for step in t)",
        "(t > 0).sum() == 1",
        "(t > 0).max()",
        "len(t[t > 0])",
        "len(np.flatnonzero(t > 0))",
        "np.nanmax(t) > 0",
        "np.nanmean(t) == 1",
        "np.nansum(t)",
        "np.fmax.reduce(t)",
        "np.nan_to_num(t, nan=0).any()",
        "np.where(np.isnan(t), 0, t).any()",
        "(np.isnan(t) | (t > 0)).all()",
        "(np.isfinite(t) & (t != 0)).any()",
        "t.max(where=~np.isnan(t), initial=0)",
        "np.isnan(t[0]) and 'nan' in repr(t) and 'nan' in f'{t}' and t[3]",
        "np.array_equal(t, [np.nan, np.nan, np.nan, 1], equal_nan=True)",
    ],
)
def test_a_reading_that_allows_for_them_keeps_working(expression):
    assert verdicts(eval(f"lambda t: {expression}")) == EVEN


def test_always_and_eventually():
    def judged(check):
        def rule(episode):
            check(episode, episode.trace["is_success"])

        return [row.success for row in evaluate("noop", TASKS["info"], rules=rule, episodes=10).episodes]

    assert judged(lambda episode, trace: episode.eventually("solved", trace > 0)) == EVEN
    for check in (
        lambda episode, trace: episode.always("solved", trace > 0),
        lambda episode, trace: episode.eventually("solved", trace != 0),
        lambda episode, trace: episode.eventually("solved", trace),
    ):
        with pytest.raises(PolicyEvalError, match=CURE):
            judged(check)


@pytest.mark.skipif(not hasattr(gymnasium.vector, "AutoresetMode"), reason="needs Gymnasium 1.1")
def test_a_vector_environments_flag_does_not_outlive_its_step():
    class Bumps(LastStep):
        def outcome(self, action):
            return 0.0, self.t == 4, False, {"bumped": True} if self.t == 1 else {}

    def rule(episode):
        assert episode.trace["seen"].tolist() == [True, False, False, False]

    task = vector(Bumps, signals=lambda observation, info: {"seen": info["bumped"]})
    assert evaluate("noop", task, rules=rule, episodes=2, batch=2).success.count == 2


def test_such_a_signal_is_still_recorded(tmp_path):
    def rule(episode):
        assert episode.final["is_success"]

    evaluate("noop", TASKS["info"], rules=rule, episodes=2, out=tmp_path / "out", record=[1])
    (recording,) = tmp_path.glob("out/recordings/*.mcap")
    with recording.open("rb") as file:
        assert any(b"is_success" in message.data for _, _, message in make_reader(file).iter_messages())


@pytest.mark.parametrize(
    "read",
    [
        lambda trace: any(step != 0 for step in trace),
        lambda trace: np.logical_or.accumulate(trace)[-1],
        lambda trace: np.stack([trace != 0]).any(),
        lambda trace: np.concatenate([trace != 0, [False]]).any(),
        lambda trace: trace[-1] - trace[0] > 10,
        lambda trace: abs(trace[0]) > 10,
        lambda trace: trace @ trace > 10,
        lambda trace: trace.dot(trace) > 10,
    ],
)
def test_an_absent_step_stays_absent_through_arithmetic_and_joins(read):
    trace = partial_trace("flag", np.zeros(3), np.array([False, False, True]))
    with pytest.raises(PolicyEvalError, match="'flag' is absent on some steps"):
        read(trace)
