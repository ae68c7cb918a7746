"""Real websocket servers on loopback, which speak openpi's protocol or vla-eval's."""

import threading
from contextlib import contextmanager, suppress

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


def array(fields):
    """Decode an array of either protocol. openpi's keys are bytes, and vla-eval's are text."""
    fields = {key.decode() if isinstance(key, bytes) else key: value for key, value in fields.items()}
    return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])


def packed(actions):
    fields = {b"__ndarray__": True, b"data": actions.tobytes(), b"dtype": actions.dtype.str, b"shape": actions.shape}
    return msgpack.packb({"actions": fields, "server_timing": {"infer_ms": 1.0}})


@contextmanager
def listening(handle, **options):
    """Run `handle(connection)` on a thread for each connection, and yield the address."""

    def handle_quietly(connection):
        with suppress(ConnectionClosed):
            handle(connection)

    with serve(handle_quietly, "127.0.0.1", 0, **options) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}"


def answer_all(connection, answer):
    for message in connection:
        if (reply := answer(msgpack.unpackb(message), connection)) is not None:
            connection.send(reply)


def server(answer, greeting=b"\x80", **options):
    """An openpi server. `answer(request, connection)` gives the bytes to send back."""

    def handle(connection):
        connection.send(greeting)
        answer_all(connection, answer)

    return listening(handle, **options)


def session_server(on_message, **options):
    """A vla-eval server. `on_message(type, payload, connection)` gives the actions for an observation."""

    def answer(message, connection):
        kind = message["type"]
        actions = on_message(kind, message["payload"], connection)
        if kind == "hello":
            payload = {"protocol_version": 1, "model_server": "Toy"}
        elif kind == "observation":
            kind, payload = "action", {"actions": actions}
        else:
            return None
        return msgpack.packb({**message, "type": kind, "payload": payload})

    return listening(lambda connection: answer_all(connection, answer), **options)
