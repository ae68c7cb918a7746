"""This module starts the cluster of `--policy-ray=local`, which must stay on loopback.

`ray.init()` cannot be used for that. It starts Ray's API server even with the dashboard and usage
statistics off, and the server asks three clouds' metadata addresses where it runs. So the head node
is started from Ray's private `Node` class, with that step left out.

Any release of Ray may change a private class. Everything that is relied on is therefore checked,
and the run is refused if a check fails. There is no fallback.
"""

import inspect
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError

LOCAL = "local"
LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 2**29
_TESTED_RAY = "2.61"


def stay_off_the_network() -> None:
    """Turn off Ray's usage statistics and its address lookup. Call this before Ray is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this applies on Linux too. Without it, Ray replaces a loopback address
    # with the address that routes to 8.8.8.8.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def start_local(folder: str, cores: int) -> Any:
    """Start a head node on loopback, and return Ray's `Node`. Call this before Ray is imported.

    Args:
        folder: Where Ray keeps its sockets and logs. The path must be short.
        cores: The number of CPUs that the node offers.

    Raises:
        PolicyEvalError: The installed Ray cannot be kept on loopback.
    """
    stay_off_the_network()
    node_class = _import_private("ray._private.node", "Node")
    parameters_class = _import_private("ray._private.parameter", "RayParams")
    parameters = {
        "node_ip_address": LOOPBACK,
        "num_cpus": cores,
        "temp_dir": folder,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "dashboard_agent_listen_port": 0,
    }
    options = {"head": True, "shutdown_at_exit": False, "spawn_reaper": True}

    _check_address_is_kept()
    _check_api_server_can_be_skipped(node_class)
    _check_arguments(parameters_class, parameters)
    _check_arguments(node_class, options)

    overrides = {"start_api_server": _skip_api_server, "skipped_api_server": False}
    node = type("Node", (node_class,), overrides)(parameters_class(**parameters), **options)
    try:
        _check_started_node(node)
    except PolicyEvalError:
        # If this method has changed too, the processes end with the driver's session.
        with suppress(Exception):
            stop_local(node)
        raise
    return node


def stop_local(node: Any) -> None:
    """Kill the processes of a node that `start_local` returned."""
    node.kill_all_processes(check_alive=False, wait=True)


def _skip_api_server(node: Any, *args: Any, **kwargs: Any) -> None:
    node.skipped_api_server = True


def _import_private(module: str, name: str) -> Any:
    # An error in Ray's own import is a broken installation, and is reported as it is.
    import_module("ray")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        raise _refusal(f"it has no {module}.{name}") from None


def _check_address_is_kept() -> None:
    if _import_private("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"):
        raise _refusal("it ignores RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")


def _check_api_server_can_be_skipped(node_class: Any) -> None:
    """Refuse a class in which overriding `start_api_server` would silently do nothing."""
    if not callable(getattr(node_class, "start_api_server", None)):
        raise _refusal("its Node class has no start_api_server method")
    caller = inspect.unwrap(getattr(node_class, "start_head_processes", object))
    if not inspect.isfunction(caller) or "start_api_server" not in caller.__code__.co_names:
        raise _refusal("its Node.start_head_processes does not call start_api_server")


def _check_arguments(ray_class: Any, names: Iterable[str]) -> None:
    """Refuse a class that does not take these arguments by name. `**kwargs` could drop one."""
    accepted = inspect.signature(ray_class).parameters
    for name in names:
        if name not in accepted:
            raise _refusal(f"its {ray_class.__name__} class takes no {name} argument")


def _check_started_node(node: Any) -> None:
    if not node.skipped_api_server:
        raise _refusal("its Node class started without calling start_api_server")
    node_address = getattr(node, "node_ip_address", None)
    if node_address != LOOPBACK:
        raise _refusal(f"its node took the address {node_address}")
    gcs_address = getattr(node, "gcs_address", None)
    if not str(gcs_address).startswith(f"{LOOPBACK}:"):
        raise _refusal(f"its control service took the address {gcs_address}")


def _refusal(finding: str) -> PolicyEvalError:
    version = import_module("ray").__version__
    return PolicyEvalError(
        f"--policy-ray=local is refused, because Ray {version} cannot be kept on loopback: "
        f"{finding}. Install ray=={_TESTED_RAY}.*, use -n auto, or start a cluster yourself and "
        "give --policy-ray=HOST:PORT."
    )
