"""Servers that are slow, hang or answer wrongly, and options that are wrong."""

import socket
import threading
import time

import msgpack
import numpy as np
import pytest
from policy_server import array, packed, server
from served_toys import answer, episodes, local
from toys import Counter

from pytest_policyeval import GymTask, PolicyEvalError, load_policy
from pytest_policyeval.policies.calling.server import time_limits

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda request, connection: connection.close(), "dropped the connection"),
        (lambda request, connection: None, "did not answer within 1 s"),
        (lambda request, connection: packed(np.zeros(3)), r"answered with actions of shape \(3,\)"),
        (lambda request, connection: msgpack.packb({"actions": [[1], [2, 3]]}), "answered with the actions"),
        (lambda request, connection: msgpack.packb({"actions": None}), "answered with the actions None"),
        (lambda request, connection: b"\xc1", "sent a message that cannot be read"),
    ],
)
def test_the_replica_at_fault_is_named(fault, message, monkeypatch):
    monkeypatch.setattr(time_limits, "FIRST_ANSWER", 1)
    with server(answer) as good, server(fault) as bad, pytest.raises(PolicyEvalError, match=f"server {bad} {message}"):
        episodes(f"{good}+{bad}", 2)


def test_a_second_answer_is_not_taken_for_another_request():
    def twice(request, connection):
        connection.send(answer(request, connection))
        connection.send(answer(request, connection))
        connection.ping().wait()
        both_arrived.set()

    both_arrived = threading.Event()
    with server(twice) as address:
        policy = load_policy(address, GymTask(Counter))
        policy(np.zeros((1, 2)))
        both_arrived.wait()
        with pytest.raises(PolicyEvalError, match="a message that nobody asked for"):
            policy(np.ones((1, 2)))
        with pytest.raises(PolicyEvalError, match="are closed"):
            policy(np.ones((1, 2)))


def test_only_a_first_answer_may_be_slow_and_pings_are_answered_meanwhile(monkeypatch):
    monkeypatch.setattr(time_limits, "LATER_ANSWER", 0.5)

    def compiles_then_hangs(request, connection):
        _, step = array(request["state"])
        if step == 0:
            time.sleep(1.5)
            return answer(request, connection)

    with server(compiles_then_hangs, ping_interval=0.05, ping_timeout=1) as address:
        message = f"(?s)at step 2 .* the server {address} did not answer within 0.5 s"
        with pytest.raises(PolicyEvalError, match=message):
            episodes(address, 2)


def test_the_time_out_counts_from_the_last_answer_to_any_request(monkeypatch):
    monkeypatch.setattr(time_limits, "FIRST_ANSWER", 1)
    one_at_a_time = threading.Lock()

    def queued(request, connection):
        with one_at_a_time:
            time.sleep(0.1)
        return answer(request, connection)

    observations = np.arange(32.0).reshape(16, 2)
    with server(queued) as address:
        policy = load_policy(address, GymTask(Counter))
        np.testing.assert_allclose(policy(observations), local(observations))
        policy.close()


def test_a_server_that_hangs_late_in_a_batch_is_named_when_the_batch_times_out():
    def hangs_later(request, connection):
        _, step = array(request["state"])
        if step == 0:
            time.sleep(1)
            return answer(request, connection)

    with server(hangs_later) as address, pytest.raises(PolicyEvalError, match=f"an answer from {address}."):
        episodes(address, 1, timeout=3)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("ws://{0}+{0}", "is not an address"),
        ("ws://{0}+ws://{0}", "twice"),
        ("ws://{0},concurrency=0", "concurrency must be"),
        ("ws://{0},concurrency=many", "concurrency must be"),
        ("ws://{0},protocol=grpc", "protocol must be one of 'openpi', 'vla-eval'"),
        ("ws://{0},observer=my.module:f", "unknown option 'observer'"),
        ("noop,concurrency=2", "options for servers"),
    ],
)
def test_bad_options_are_refused_before_any_connection(reference, message):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(PolicyEvalError, match=message):
            episodes(reference.format(f"127.0.0.1:{ours.getsockname()[1]}"))
