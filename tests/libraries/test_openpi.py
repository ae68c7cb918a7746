"""Our client and openpi's own send a server the same requests, and read its answers alike."""

import threading

import numpy as np
import pytest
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
