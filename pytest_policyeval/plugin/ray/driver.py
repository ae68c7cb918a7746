"""The only process that talks to Ray. `RayPool` starts it, and it ends when that closes its line or dies.

Ray takes over signal handlers, waits minutes for a cluster that does not answer, and exits the process when one goes
away. None of that may happen to the process that decides the exit code.
"""

import os
import pickle
import queue
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pytest_policyeval.base.errors import PolicyEvalError
from pytest_policyeval.schema.messages import Fail

from .actor import Ended, Fetch, Guest, WorkerActor
from .project_files import FileManifest, parcels_of

LOCAL = "local"
_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 8.0
_STORE_BYTES = 2**29


class ClusterSpec(NamedTuple):
    address: str
    shipment: FileManifest
    guest: Guest
    # For each worker.
    cores: int
    device: str | None
    # For the cluster that `local` starts.
    local_cores: int


class Connected(NamedTuple):
    capacity: int


class Placed(NamedTuple):
    machine: str


def capacity(nodes: Iterable[dict[str, float]], cores: int, device: str | None) -> tuple[int, int]:
    """How many workers fit on nodes with these resources, and the GPUs that each takes."""
    sizes = [(int(node.get("CPU", 0) // cores), int(node.get("GPU", 0))) for node in nodes]
    with_gpu = sum(map(min, sizes))
    if not any(by_cores for by_cores, _ in sizes):
        raise PolicyEvalError(
            f"no node of the Ray cluster has {'a CPU' if cores == 1 else f'{cores} CPUs'} for a worker. "
            f"Start worker nodes{'' if cores == 1 else ', or lower --policy-threads'}."
        )
    if device is not None and device.startswith("cuda") and not with_gpu:
        raise PolicyEvalError(
            f"the device is {device}, but no node of the Ray cluster has a GPU and a CPU for a worker. "
            "Add such a node, or give --policy-device=cpu."
        )
    if with_gpu and (device is None or device.startswith("cuda")):
        return with_gpu, 1
    return sum(by_cores for by_cores, _ in sizes), 0


def start_local(folder: str, cores: int, **settings: Any) -> Any:
    """A head node on loopback. Call this before Ray is imported.

    `ray.init()` would start the API server even with the dashboard and usage statistics off, and that asks three
    clouds' metadata addresses where it runs.
    """
    stay_off_the_network()
    node_class: Any = import_module("ray._private.node").Node
    quiet = type("Node", (node_class,), {"start_api_server": lambda *_, **__: None})
    parameters = import_module("ray._private.parameter").RayParams(
        node_ip_address=_LOOPBACK,
        num_cpus=cores,
        temp_dir=folder,
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        **settings,
    )
    return quiet(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True)


def stay_off_the_network() -> None:
    # Despite its name, the second holds on Linux too. Without it, Ray swaps a loopback address for the one that
    # routes to 8.8.8.8.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def end_session(leader: int) -> None:
    """Kill a process that leads a session, with all that it started there. Ray gives workers groups of their own."""
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with suppress(OSError):
            if name.isdecimal() and os.getsid(int(name)) == leader != os.getpgid(int(name)):
                os.kill(int(name), signal.SIGKILL)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


class _Driver:
    def __init__(self, line: Connection, order: ClusterSpec, folder: str) -> None:
        self._line, self._order, self._folder = line, order, folder
        self._sending, self._packing = threading.Lock(), threading.Lock()
        self._node: Any = None
        self._hosts: dict[int, Any] = {}
        self._placed: set[int] = set()
        self._parcels: dict[str | None, list[Any]] = {}

    def say(self, number: int | None, message: object) -> None:
        with self._sending, suppress(OSError):
            self._line.send((number, message if isinstance(message, bytes) else pickle.dumps(message)))

    def connect(self) -> None:
        order, address = self._order, self._order.address
        stay_off_the_network()
        if address == LOCAL:
            # Other users of this machine can reach loopback too.
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
            self._node = start_local(self._folder, order.local_cores)
            address = self._node.gcs_address
        self._ray = import_module("ray")
        # By default, this process's folders would come first on the workers' import path.
        os.chdir(self._folder)
        self._ray.init(address, log_to_driver=False, _node_ip_address=_LOOPBACK if self._node else None)
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        count, self._gpus = capacity(nodes, order.cores, order.device)
        self._shipment = self._ray.put(order.shipment)
        self.say(None, Connected(count))

    def start_worker(self, number: int) -> None:
        actor = self._ray.remote(num_cpus=self._order.cores, num_gpus=self._gpus, max_concurrency=3)(WorkerActor)
        self._hosts[number] = actor.remote(self._shipment)
        threading.Thread(target=self._attend, args=(number, self._hosts[number]), daemon=True).start()

    def tell(self, number: int, packed: bytes) -> None:
        if (host := self._hosts.get(number)) is not None:
            host.tell.remote(packed)

    def _attend(self, number: int, host: Any) -> None:
        ray, guest = self._ray, self._order.guest
        try:
            self.say(number, Placed(ray.get(host.machine.remote())))
            self._placed.add(number)
            self._ship(host, None)
            # A worker that took no GPU must not find one, or the run would mix devices.
            hidden = {} if self._gpus else {"CUDA_VISIBLE_DEVICES": ""}
            ray.get(host.start.remote(guest._replace(variables={**guest.variables, **hidden})))
            ended = self._carry(number, host)
            ray.get(host.stop.remote(False))
        except PolicyEvalError as error:
            self.say(None, Fail(str(error)))
            return
        except Exception as error:
            ended = Ended(None, str(error).strip())
        self._hosts.pop(number, None)
        ray.kill(host)
        self.say(number, ended)

    def _carry(self, number: int, host: Any) -> Ended:
        while True:
            for packed in self._ray.get(host.listen.remote()):
                message = pickle.loads(packed)
                if isinstance(message, Ended):
                    return message
                if isinstance(message, Fetch):
                    self._ship(host, message.path)
                    self.tell(number, pickle.dumps(True))
                else:
                    self.say(number, packed)

    def _ship(self, host: Any, path: str | None) -> None:
        """A stand-in's content, or all that is sent at once. A file is read once, so every worker gets the same."""
        shipment = self._order.shipment
        if path is not None and path not in shipment.files:
            raise PolicyEvalError(f"a Ray worker asked for {path}, which is not among the files that are sent.")
        with self._packing:
            if path not in self._parcels:
                paths = sorted(shipment.at_once) if path is None else [path]
                self._parcels[path] = [self._ray.put(parcel) for parcel in parcels_of(paths)]
        for parcel in self._parcels[path]:
            self._ray.get(host.store.remote(parcel))

    def close(self, gently: bool) -> None:
        with suppress(Exception):
            stops = [host.stop.remote(gently) for number, host in [*self._hosts.items()] if number in self._placed]
            if stops:
                self._ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        if self._node is not None:
            self._node.kill_all_processes(check_alive=False, wait=True)
        elif self._hosts:
            self._ray.shutdown()


def _in_background(work: Callable[[], None], driver: _Driver) -> None:
    def run() -> None:
        try:
            work()
        except PolicyEvalError as error:
            driver.say(None, Fail(str(error)))
        except Exception as error:
            driver.say(None, Fail(f"Ray could not be started or joined: {type(error).__name__}: {error}"))

    threading.Thread(target=run, daemon=True).start()


def main() -> None:
    line, folder = Connection(int(sys.argv[1])), sys.argv[2]
    os.set_inheritable(line.fileno(), False)
    driver, gently = _Driver(line, line.recv(), folder), False
    requests: queue.SimpleQueue[tuple[int, bytes | None]] = queue.SimpleQueue()

    def serve() -> None:
        driver.connect()
        while True:
            number, packed = requests.get()
            driver.start_worker(number) if packed is None else driver.tell(number, packed)

    # This thread only listens, so that it can end the process wherever Ray hangs.
    _in_background(serve, driver)
    with suppress(EOFError, OSError):
        while (request := line.recv()) is not None:
            requests.put(request)
        gently = True
    closing = threading.Thread(target=driver.close, args=(gently,), daemon=True)
    closing.start()
    closing.join(2 * _STOP_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    end_session(os.getpid())
