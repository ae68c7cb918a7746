"""vla-eval's protocol, in which each episode is a session."""

import threading

import numpy as np
import pytest
from policy_server import array, server, session_server
from served_toys import episodes, local

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.policies.calling.server import replica

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


def test_each_episode_has_a_session_of_its_own():
    sessions, ended = {}, {}

    def remembers(kind, payload, connection):
        if kind == "episode_start":
            assert connection not in sessions
            sessions[connection] = (payload["task"], [])
        elif kind == "episode_end":
            task, seen = sessions.pop(connection)
            ended[task["seed"]] = (task["name"], payload["steps"], seen)
        elif kind == "observation":
            _, seen = sessions[connection]
            seen.append(array(payload["state"]).tolist())
            return local(np.array(seen[-1])).tolist()

    with session_server(remembers) as first, session_server(remembers) as second:
        assert episodes(f"{first}+{second},protocol=vla-eval,concurrency=2", 11, batch=4) == episodes(local, 11)
    steps = {seed: 2 + seed % 4 for seed in range(11)}
    assert ended == {seed: ("Uneven", n, [[seed, step] for step in range(n)]) for seed, n in steps.items()}


def test_sessions_are_never_shared_where_the_server_takes_one_connection():
    def one_session():
        only = threading.Lock()

        def on_message(kind, payload, connection):
            if kind == "hello" and not only.acquire(blocking=False):
                connection.close()
            if kind == "observation":
                return local(array(payload["state"])).tolist()

        return session_server(on_message)

    with one_session() as address, pytest.raises(PolicyEvalError, match="lower the batch"):
        episodes(f"{address},protocol=vla-eval")
    with one_session() as address:
        assert episodes(f"{address},protocol=vla-eval", batch=1) == episodes(local)


def test_the_wrong_protocol_is_named(monkeypatch):
    monkeypatch.setattr(replica, "_GREETING", 0.1)
    with session_server(lambda *message: None) as address, pytest.raises(PolicyEvalError, match="protocol=vla-eval"):
        episodes(address)
    with server(lambda *request: None) as address, pytest.raises(PolicyEvalError, match="leave out protocol"):
        episodes(f"{address},protocol=vla-eval")
