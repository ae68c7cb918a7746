"""A real websocket server on loopback, which speaks openpi's protocol."""

import threading
from contextlib import contextmanager

import msgpack
import numpy as np
from websockets.sync.server import serve


def array(fields):
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])


def packed(actions):
    fields = {b"__ndarray__": True, b"data": actions.tobytes(), b"dtype": actions.dtype.str, b"shape": actions.shape}
    return msgpack.packb({"actions": fields, "server_timing": {"infer_ms": 1.0}})


@contextmanager
def server(answer, greeting=b"\x80"):
    """`answer(request, connection)` gives the bytes to send back."""

    def handle(connection):
        connection.send(greeting)
        for message in connection:
            if (reply := answer(msgpack.unpackb(message), connection)) is not None:
                connection.send(reply)

    with serve(handle, "127.0.0.1", 0) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}"
