"""Requests in flight together, and servers that take one connection."""

import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http import HTTPStatus

import pytest
from policy_server import answer_all, listening, server
from served_toys import answer, episodes, local
from toys import RULE, Counter

from pytest_policyeval import Checkpoint, GymTask, evaluate
from pytest_policyeval.policies.calling.server import replica

pytestmark = pytest.mark.filterwarnings("ignore:.*is a server")


def test_the_csv_has_the_same_bytes_at_any_concurrency_when_answers_come_in_random_order(project):
    delays = random.Random(0)
    arrived, answered = [], []

    def shuffled(request, connection):
        arrived.append(request)
        time.sleep(delays.uniform(0, 0.004))
        answered.append(request)
        return answer(request, connection)

    project.write("test_eval.py", RULE)
    files = set()
    with server(shuffled) as address:
        for option in (",concurrency=1", ",concurrency=3", ""):
            assert project.run(f"--policy={address}{option}", "--episodes=20", "--policy-batch=16").code == 0
            assert (arrived == answered) == (option == ",concurrency=1")
            files.add(project.csv_bytes())
            arrived.clear()
            answered.clear()
    assert len(files) == 1
    assert len({row["total_reward"] for row in project.rows()}) == 20


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 16), (4, 4), (32, 32)])
def test_as_many_requests_are_in_flight_as_asked_for(concurrency, expected):
    # No request is answered until that many have arrived.
    together = threading.Barrier(expected, timeout=30)
    connections = set()

    def held(request, connection):
        connections.add(connection)
        together.wait()
        return answer(request, connection)

    with server(held) as address:
        remote = evaluate(Checkpoint(address, concurrency=concurrency), GymTask(Counter), episodes=32, batch=32)
    assert remote.episodes == evaluate(local, GymTask(Counter), episodes=32, batch=32).episodes
    assert len(connections) == expected


def refuses_the_handshake():
    only = threading.Lock()

    def refuse(connection, request):
        if not only.acquire(blocking=False):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "busy")

    return server(answer, process_request=refuse)


def serves_one(others):
    """`others(connection)` handles every connection but the first."""
    only = threading.Lock()

    def handle(connection):
        if not only.acquire(blocking=False):
            return others(connection)
        connection.send(b"\x80")
        answer_all(connection, answer)

    return listening(handle)


def greets_and_ignores(connection):
    connection.send(b"\x80")
    list(connection)


@contextmanager
def accepts_one():
    """A relay that leaves later connections in the kernel's queue."""

    def pipe(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=pipe, args=(near, far), daemon=True).start()
            pipe(far, near)

    with server(answer) as address, socket.create_server(("127.0.0.1", 0)) as listener:
        port = int(address.rpartition(":")[2])
        threading.Thread(target=relay, daemon=True).start()
        yield f"ws://127.0.0.1:{listener.getsockname()[1]}"


ONE_CONNECTION = {
    "refuses the handshake": refuses_the_handshake,
    "never accepts": accepts_one,
    "closes": lambda: serves_one(lambda connection: None),
    "says busy": lambda: serves_one(lambda connection: connection.send("busy")),
    "never greets": lambda: serves_one(list),
    "greets and closes": lambda: serves_one(lambda connection: connection.send(b"\x80")),
    "greets and never answers": lambda: serves_one(greets_and_ignores),
}


@pytest.mark.parametrize("kind", ONE_CONNECTION)
def test_a_server_that_takes_one_connection_works(kind, monkeypatch):
    monkeypatch.setattr(replica, "_IGNORED_AFTER", 0.2)
    with ONE_CONNECTION[kind]() as address:
        assert episodes(address) == episodes(local)
    assert "policyeval-server" not in [thread.name for thread in threading.enumerate()]
