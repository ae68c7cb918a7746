"""Our client and openpi's own send a server the same requests, and get the same episodes: tox -e openpi.

openpi itself is not on PyPI. Where it is installed, its own server is tested too.
"""

import asyncio
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from policy_server import listening
from server_recipes import outcomes, reach, reacher_episode, run_recipe
from toys import Slider
from websockets.sync.server import serve

from pytest_policyeval import load_policy

codec = pytest.importorskip("openpi_client.msgpack_numpy")
client = pytest.importorskip("openpi_client.websocket_client_policy")


def test_against_openpi_client():
    requests = []

    def handle(connection):
        connection.send(codec.packb({"name": "test"}))
        for message in connection:
            requests.append(request := codec.unpackb(message))
            actions = (
                np.arange(4, dtype=np.float32)[:, None] * request["state"].sum() + request["images"]["wrist"].max()
            )
            connection.send(codec.packb({"actions": actions, "value": np.float32(1)}))

    image = np.random.default_rng(0).integers(0, 255, (8, 6, 3), np.uint8)
    single = {"state": np.array([0.5, 2.0]), "images": {"wrist": image}, "prompt": "lift é", "grip": np.float32(1)}
    batch = {"state": [single["state"]], "images": {"wrist": [image]}, "prompt": ["lift é"], "grip": [single["grip"]]}
    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.socket.getsockname()[1]
        reference = client.WebsocketClientPolicy("127.0.0.1", port)
        expected = reference.infer(single)["actions"]
        reference._ws.close()
        policy = load_policy(f"ws://127.0.0.1:{port},chunk=4", Slider())
        actions = [policy(batch)[0] for _ in range(4)]
        policy.close()
    np.testing.assert_array_equal(actions, expected)
    theirs, ours = requests
    np.testing.assert_equal(ours, theirs)
    assert codec.packb(ours) == codec.packb(theirs)


METADATA = {"checkpoint": "runs/reach/29999", "reset_pose": np.zeros(2)}


class Reaches:
    def infer(self, observation):
        assert observation["prompt"] == "touch the red dot"
        return {"actions": np.float32(0.7 ** np.arange(10)[:, None] * reach(observation["observation/state"]))}


def stand_in_server():
    def handle(connection):
        connection.send(codec.packb(METADATA))
        for message in connection:
            connection.send(codec.packb(Reaches().infer(codec.unpackb(message))))

    return listening(handle)


@contextmanager
def own_server():
    serving = pytest.importorskip("openpi.serving.websocket_policy_server")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    loop = asyncio.new_event_loop()
    task = loop.create_task(serving.WebsocketPolicyServer(Reaches(), "127.0.0.1", port, METADATA).run())
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),), daemon=True)
    thread.start()
    try:
        # It is listening long before pytest has started in the project.
        yield f"ws://127.0.0.1:{port}"
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


def plain_loop(address, seeds):
    reference = client.WebsocketClientPolicy(address)
    plan = []

    def policy(state):
        if not plan:
            plan.extend(reference.infer({"observation/state": state, "prompt": "touch the red dot"})["actions"][:5])
        return plan.pop(0)

    found = []
    for seed in seeds:
        plan.clear()
        found.append(reacher_episode(seed, policy))
    reference._ws.close()
    return found


@pytest.mark.parametrize("server", [stand_in_server, own_server])
def test_the_recipe_equals_a_plain_loop(project, server):
    with server() as address:
        run = run_recipe(project, "openpi", address)
        expected = plain_loop(address, range(32))
    assert (run.code, outcomes(project)) == (0, expected)
    assert {success for success, _, _ in expected} == {True, False}
    assert run.says("checkpoint=runs/reach/29999")
