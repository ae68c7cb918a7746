"""vla-eval's own model server gives us the episodes that it gives its own client: tox -e vla-eval."""

import asyncio

import numpy as np
import pytest
from server_recipes import outcomes, reach, reacher_episode, run_recipe
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, evaluate, load_policy

vla_eval = pytest.importorskip("vla_eval")
Connection = pytest.importorskip("vla_eval.connection").Connection
PredictModelServer = pytest.importorskip("vla_eval.model_servers.predict").PredictModelServer

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


class Smoothing(PredictModelServer):
    """It keeps its last action for each session, beside the chunk that its base class keeps."""

    def __init__(self, **options):
        super().__init__(chunk_size=2, **options)
        self.last = {}
        self.ended = 0

    async def on_episode_start(self, config, ctx):
        self.last[ctx.session_id] = np.zeros(2)
        await super().on_episode_start(config, ctx)

    async def on_episode_end(self, result, ctx):
        del self.last[ctx.session_id]
        self.ended += 1
        await super().on_episode_end(result, ctx)

    def predict_batch(self, observations, contexts):
        answers = []
        for observation, ctx in zip(observations, contexts, strict=True):
            assert observation["task_description"] == "touch the red dot"
            action = 0.8 * np.array(reach(observation["state"])) + 0.2 * self.last[ctx.session_id]
            self.last[ctx.session_id] = action
            answers.append({"actions": np.stack([action, action * (1 - ctx.step / 100)])})
        return answers


def plain_loop(url, seeds):
    with asyncio.Runner() as runner:
        connection = Connection(url)
        runner.run(connection.connect())

        def policy(state):
            observation = {"images": {}, "state": state, "task_description": "touch the red dot"}
            return runner.run(connection.act(observation))["actions"]

        found = []
        for seed in seeds:
            runner.run(connection.start_episode({"task": {"name": "Reacher-v5"}}))
            found.append(reacher_episode(seed, policy))
            runner.run(connection.end_episode({}))
        runner.run(connection.close())
    return found, connection.server_info


@pytest.mark.parametrize(("max_batch_size", "workers"), [(1, 0), (8, 2)])
def test_the_recipe_equals_a_plain_loop(project, max_batch_size, workers):
    model = Smoothing(max_batch_size=max_batch_size, max_wait_time=0.001)
    with vla_eval.serve_background(model, host="127.0.0.1") as server:
        run = run_recipe(project, "vla-eval", server.url, "-n", workers)
        assert (run.code, model.ended, model.last) == (0, 32, {})
        expected, server_info = plain_loop(server.url, range(32))
    assert outcomes(project) == expected
    assert {success for success, _, _ in expected} == {True, False}
    assert project.evaluation()["result"]["checkpoint"]["server"]["metadata"] == server_info
    assert run.says("model_server=Smoothing")


def test_the_model_is_given_what_its_own_client_would_give_it():
    seen = []

    class Looks(PredictModelServer):
        def predict(self, obs, ctx):
            seen.append(obs)
            return {"actions": np.zeros(1)}

    async def ask(url):
        async with Connection(url) as connection:
            await connection.act(single)

    image = np.random.default_rng(0).integers(0, 255, (8, 6, 3), np.uint8)
    single = {"images": {"wrist": image}, "task_description": "lift é", "grip": np.float32(0.1)}
    batch = {"images": {"wrist": [image]}, "task_description": ["lift é"], "grip": [single["grip"]]}
    with vla_eval.serve_background(Looks(), host="127.0.0.1") as server:
        asyncio.run(ask(server.url))
        policy = load_policy(f"{server.url},protocol=vla-eval", GymTask(Counter))
        policy(batch)
        policy.close()
    theirs, ours = seen
    np.testing.assert_equal(ours, theirs)
    assert (ours["images"]["wrist"].dtype, type(ours["grip"])) == (np.uint8, type(theirs["grip"]))


class FailsToAct(PredictModelServer):
    def predict(self, obs, ctx):
        raise RuntimeError("CUDA out of memory")


class FailsToStart(PredictModelServer):
    def predict(self, obs, ctx):
        return {"actions": np.zeros(1)}

    async def on_episode_start(self, config, ctx):
        raise KeyError("suite")


@pytest.mark.parametrize(
    ("model", "option", "message"),
    [
        (FailsToAct, ",protocol=vla-eval", "reported an error:\nobservation_failed: RuntimeError: CUDA out of memory"),
        (FailsToStart, ",protocol=vla-eval", "reported an error:\nepisode_start_failed: KeyError: 'suite'"),
        (FailsToAct, "", "speaks vla-eval's protocol. Add the option protocol=vla-eval"),
    ],
)
def test_errors_name_the_server_and_the_cause(model, option, message):
    with (
        vla_eval.serve_background(model(), host="127.0.0.1") as server,
        pytest.raises(PolicyEvalError, match=f"{server.url} {message}"),
    ):
        evaluate(server.url + option, GymTask(Counter), episodes=4)
