"""Policies behind a real websocket server on loopback."""

import socket

import msgpack
import numpy as np
import pytest
from policy_server import array, packed, server
from toys import RULE, Counter, Slider

from pytest_policyeval import Checkpoint, GymTask, PolicyEvalError, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


def test_chunks_from_a_server_give_what_the_same_function_gives_locally():
    requests = []

    def chunk(state):
        return (state[..., 0, None, None] + state[..., 1, None, None] + np.arange(4)[:, None]) / 20

    def answer(request, connection):
        requests.append(request)
        return packed(chunk(array(request["state"])))

    with server(answer) as address, pytest.warns(UserWarning, match="neither seeded nor reset"):
        remote = evaluate(f"{address},chunk=3", GymTask(Counter), episodes=5)
    assert remote.episodes == evaluate(Checkpoint(chunk, chunk=3), GymTask(Counter), episodes=5).episodes
    assert len(requests) == 5 * 2


def test_the_key_is_sent_and_chunks_must_be_asked_for(monkeypatch):
    monkeypatch.setenv("POLICYEVAL_API_KEY", "secret")
    keys = set()

    def answer(request, connection):
        keys.add(connection.request.headers["Authorization"])
        return packed(np.zeros((10, 1)))

    with server(answer) as address, pytest.raises(PolicyEvalError, match=r"chunks of 10 actions"):
        evaluate(address, Slider(), episodes=2)
    assert keys == {"Api-Key secret"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda request, connection: connection.close(), "dropped the connection"),
        (lambda request, connection: "Traceback: CUDA out of memory", "CUDA out of memory"),
        (lambda request, connection: msgpack.packb({"action": [0]}), "the keys 'action'"),
        # The server's time limit and the batch's are close, and either may come first.
        (lambda request, connection: None, "--policy-timeout"),
    ],
)
def test_a_baseline_server_that_fails_makes_nobody_better(project, answer, message):
    project.write("test_eval.py", RULE, "def test_better(evaluation): evaluation.require_better()")
    with server(answer) as address:
        run = project.run("--policy=toys:solves_87", f"--compare={address}", "--policy-timeout=3")
    assert (run.code, project.has_report()) == (2, False)
    assert run.says(message, address)


def test_an_address_where_nothing_listens():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(PolicyEvalError, match="no policy server answers"):
            evaluate(f"ws://127.0.0.1:{ours.getsockname()[1]}", Slider())
