"""The driver is the only process of a run that talks to Ray.

Ray takes over signal handlers, waits minutes for a cluster that does not answer, and exits the
process when a cluster goes away. None of that may happen to the process that decides the exit code.
So `RayPool` starts the driver as a child, which ends when the pool closes the connection or dies.
"""

import os
import pickle
import queue
import secrets
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.messages import Fail

from .actor import Fetch, WorkerActor, WorkerCommand, WorkerExit
from .local_cluster import LOCAL, LOOPBACK, start_local, stay_off_the_network, stop_local
from .processes import end_session
from .project_files import FileManifest, read_chunks

_STOP_SECONDS = 8.0
# An actor's `receive` blocks, and `send` and `stop` must be able to run beside it.
_ACTOR_THREADS = 3


class ClusterSpec(NamedTuple):
    """The spec is the pool's first message to the driver, and describes the whole job.

    Attributes:
        address: The value of `--policy-ray`.
        manifest: The files that each worker needs.
        command: How to start a worker process.
        cores_per_worker: The number of CPUs that each worker holds.
        device: The value of `--policy-device`, if it was given.
        local_cores: The number of CPUs of the cluster that `local` starts.
    """

    address: str
    manifest: FileManifest
    command: WorkerCommand
    cores_per_worker: int
    device: str | None
    local_cores: int


class StartWorker(NamedTuple):
    """The pool sends this to have a worker started under a new number."""

    number: int


class ToWorker(NamedTuple):
    """The pool sends this to have a pickled message passed to a worker."""

    number: int
    pickled: bytes


class Shutdown(NamedTuple):
    """The pool sends this to end the run gently. Just closing the connection ends it at once."""


class FromWorker(NamedTuple):
    """The driver sends this with a pickled message from a worker, or about one."""

    number: int
    pickled: bytes


class Connected(NamedTuple):
    """The driver sends this once it has joined the cluster."""

    max_workers: int


class Placed(NamedTuple):
    """This message says that Ray has found a machine for a worker."""

    hostname: str


class Capacity(NamedTuple):
    """The capacity is how many workers fit on a cluster, and how many GPUs each one holds."""

    workers: int
    gpus_per_worker: int


def capacity(nodes: Iterable[dict[str, float]], cores: int, device: str | None) -> Capacity:
    """Count the workers that fit on a cluster.

    Args:
        nodes: The resources of each node, as Ray lists them.
        cores: The number of CPUs that each worker holds.
        device: The value of `--policy-device`. With None, GPUs are used if there are any.

    Raises:
        PolicyEvalError: Not even one worker fits.
    """
    cpu_workers = 0
    gpu_workers = 0
    for node in nodes:
        workers = int(node.get("CPU", 0) // cores)
        cpu_workers += workers
        gpu_workers += min(workers, int(node.get("GPU", 0)))

    if cpu_workers == 0 and cores == 1:
        raise PolicyEvalError("no node of the Ray cluster has a CPU for a worker. Start worker nodes.")
    if cpu_workers == 0:
        raise PolicyEvalError(
            f"no node of the Ray cluster has {cores} CPUs for a worker. Start worker nodes, or lower --policy-threads."
        )
    needs_gpu = device is not None and device.startswith("cuda")
    if needs_gpu and gpu_workers == 0:
        raise PolicyEvalError(
            f"the device is {device}, but no node of the Ray cluster has a GPU and a CPU for a "
            "worker. Add such a node, or give --policy-device=cpu."
        )
    if gpu_workers > 0 and (needs_gpu or device is None):
        return Capacity(gpu_workers, gpus_per_worker=1)
    return Capacity(cpu_workers, gpus_per_worker=0)


class _RayDriver:
    """The driver starts actors, and relays messages between them and the pool."""

    def __init__(self, connection: Connection, spec: ClusterSpec, folder: str) -> None:
        self.requests: queue.SimpleQueue[StartWorker | ToWorker] = queue.SimpleQueue()
        self._connection = connection
        self._spec = spec
        self._folder = folder
        self._send_lock = threading.Lock()
        self._upload_lock = threading.Lock()
        self._local_node: Any = None
        self._actors: dict[int, Any] = {}
        self._placed: set[int] = set()
        # References to the uploaded chunks of each file. None stands for all that is sent at the start.
        self._uploads: dict[str | None, list[Any]] = {}

    def serve(self) -> None:
        """Join the cluster, then carry out the pool's requests until the process ends."""
        try:
            self._connect()
            while True:
                request = self.requests.get()
                if isinstance(request, StartWorker):
                    self._start_worker(request.number)
                else:
                    self._send_to_worker(request.number, request.pickled)
        except PolicyEvalError as error:
            self._send_to_pool(Fail(str(error)))
        except Exception as error:
            reason = f"Ray could not be started or joined: {type(error).__name__}: {error}"
            self._send_to_pool(Fail(reason))

    def close(self, gently: bool) -> None:
        """Stop the workers, then leave the cluster, or stop it if it is the local one."""
        with suppress(Exception):
            self._stop_workers(gently)
        if self._local_node is not None:
            stop_local(self._local_node)
        elif self._actors:
            self._ray.shutdown()

    def _connect(self) -> None:
        stay_off_the_network()
        address = self._spec.address
        own_address = None
        if address == LOCAL:
            # Other users of this machine can reach loopback too.
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
            self._local_node = start_local(self._folder, self._spec.local_cores)
            address = self._local_node.gcs_address
            own_address = LOOPBACK
        self._ray = import_module("ray")
        # Ray puts this process's working directory first on the workers' import path.
        os.chdir(self._folder)
        self._ray.init(address, log_to_driver=False, _node_ip_address=own_address)

        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        self._capacity = capacity(nodes, self._spec.cores_per_worker, self._spec.device)
        self._manifest_reference = self._ray.put(self._spec.manifest)
        self._send_to_pool(Connected(self._capacity.workers))

    def _start_worker(self, number: int) -> None:
        as_actor = self._ray.remote(
            num_cpus=self._spec.cores_per_worker,
            num_gpus=self._capacity.gpus_per_worker,
            max_concurrency=_ACTOR_THREADS,
        )
        actor = as_actor(WorkerActor).remote(self._manifest_reference)
        self._actors[number] = actor
        threading.Thread(target=self._supervise, args=(number, actor), daemon=True).start()

    def _supervise(self, number: int, actor: Any) -> None:
        """Follow one worker from its placement to its exit. Each worker has a thread for this."""
        try:
            hostname = self._ray.get(actor.hostname.remote())
            self._send_to_pool(FromWorker(number, pickle.dumps(Placed(hostname))))
            self._placed.add(number)
            self._send_files(actor, None)
            self._ray.get(actor.start.remote(self._worker_command()))
            worker_exit = self._relay_until_exit(number, actor)
            self._ray.get(actor.stop.remote(gently=False))
        except PolicyEvalError as error:
            self._send_to_pool(Fail(str(error)))
            return
        except Exception as error:
            worker_exit = WorkerExit(None, str(error).strip())
        self._actors.pop(number, None)
        self._ray.kill(actor)
        self._send_to_pool(FromWorker(number, pickle.dumps(worker_exit)))

    def _worker_command(self) -> WorkerCommand:
        command = self._spec.command
        if self._capacity.gpus_per_worker > 0:
            return command
        # A worker that holds no GPU must not find one, or the run would mix devices.
        return command._replace(variables={**command.variables, "CUDA_VISIBLE_DEVICES": ""})

    def _relay_until_exit(self, number: int, actor: Any) -> WorkerExit:
        while True:
            for pickled in self._ray.get(actor.receive.remote()):
                message = pickle.loads(pickled)
                if isinstance(message, WorkerExit):
                    return message
                if isinstance(message, Fetch):
                    self._send_files(actor, message.path)
                    self._send_to_worker(number, pickle.dumps(True))
                else:
                    self._send_to_pool(FromWorker(number, pickled))

    def _send_files(self, actor: Any, path: str | None) -> None:
        """Fill one placeholder, or with None, every file that is sent at the start."""
        manifest = self._spec.manifest
        if path is None:
            paths = sorted(manifest.sent_at_start)
        elif path in manifest.files:
            paths = [path]
        else:
            raise PolicyEvalError(f"a Ray worker asked for {path}, which is not among the files that are sent.")
        # Each file is read only once, so that every worker gets the same content.
        with self._upload_lock:
            if path not in self._uploads:
                self._uploads[path] = [self._ray.put(chunk) for chunk in read_chunks(paths)]
        for reference in self._uploads[path]:
            self._ray.get(actor.store.remote(reference))

    def _stop_workers(self, gently: bool) -> None:
        # Other threads remove actors, so this walks a copy.
        actors = list(self._actors.items())
        calls = [actor.stop.remote(gently) for number, actor in actors if number in self._placed]
        if calls:
            self._ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)

    def _send_to_worker(self, number: int, pickled: bytes) -> None:
        actor = self._actors.get(number)
        if actor is not None:
            actor.send.remote(pickled)

    def _send_to_pool(self, message: Connected | FromWorker | Fail) -> None:
        with self._send_lock, suppress(OSError):
            self._connection.send(message)


def main() -> None:
    """Run the driver. Its arguments are its connection's descriptor and its temporary folder."""
    connection = Connection(int(sys.argv[1]))
    folder = sys.argv[2]
    os.set_inheritable(connection.fileno(), False)
    driver = _RayDriver(connection, connection.recv(), folder)

    # The main thread never calls Ray, so that it can end the process wherever Ray hangs.
    threading.Thread(target=driver.serve, daemon=True).start()
    gently = _queue_requests(connection, driver)
    closing = threading.Thread(target=driver.close, args=(gently,), daemon=True)
    closing.start()
    closing.join(2 * _STOP_SECONDS)

    shutil.rmtree(folder, ignore_errors=True)
    end_session(os.getpid())


def _queue_requests(connection: Connection, driver: _RayDriver) -> bool:
    """Pass on the pool's requests until they end. Return whether they ended with `Shutdown`."""
    while True:
        try:
            request = connection.recv()
        except (EOFError, OSError):
            return False
        if isinstance(request, Shutdown):
            return True
        driver.requests.put(request)
