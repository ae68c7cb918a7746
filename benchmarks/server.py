"""How near a served policy comes to the ideal, against a server that takes 50 ms a request and any number at once."""

import asyncio
import multiprocessing
import statistics
import time
import warnings

import msgpack
from websockets.asyncio.server import serve

LATENCY = 0.05  # seconds
BATCH = 16
STEPS = 100
ROUNDS = 3


def run_server(ports):
    async def handle(connection):
        await connection.send(msgpack.packb({}))
        async for _ in connection:
            await asyncio.sleep(LATENCY)
            await connection.send(msgpack.packb({"actions": [0.0]}))

    async def main():
        async with serve(handle, "127.0.0.1", 0, compression=None) as server:
            ports.put(server.sockets[0].getsockname()[1])
            await server.serve_forever()

    asyncio.run(main())


def times_the_ideal(reference, steps):
    """Time a whole `evaluate()`, with connecting and the spot check. The ideal is one latency for each step."""
    from pytest_policyeval import GymTask, evaluate

    task = GymTask("Pendulum-v1", max_steps=steps)
    started = time.perf_counter()
    evaluation = evaluate(reference, task, episodes=BATCH, batch=BATCH)
    seconds = time.perf_counter() - started
    assert [row.steps for row in evaluation.episodes] == [steps] * BATCH
    return seconds / (steps * LATENCY)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*is a server")
    ports = multiprocessing.Queue()
    server = multiprocessing.Process(target=run_server, args=(ports,), daemon=True)
    server.start()
    address = f"ws://127.0.0.1:{ports.get()}"
    # The first run imports the libraries.
    times_the_ideal(address, 1)
    ratio = statistics.median(times_the_ideal(address, STEPS) for _ in range(ROUNDS))
    print(f"A batch of {BATCH} takes {ratio:.2f} times the ideal (median of {ROUNDS} runs of {STEPS} steps).")
    ratio = times_the_ideal(f"{address},concurrency=1", STEPS // 5)
    print(f"With concurrency=1 it takes {ratio:.1f} times the ideal.")
    server.terminate()
