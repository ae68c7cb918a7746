"""Gives a process that runs items its connection to the coordinator, and with Ray, its dispatcher."""

import pickle
from typing import Any, cast

import pytest

from pytest_policyeval.plugin.collection.collector import Collection
from pytest_policyeval.plugin.controller.session import Controller
from pytest_policyeval.run.connection import Connection, local_connection
from pytest_policyeval.run.execution.worker import Dispatcher
from pytest_policyeval.schema.messages import Fail, Message

from .keys import CHANNEL, RAY_SESSION, ROOT
from .options import read_settings


def connect(config: pytest.Config, controller: Controller | None) -> Connection:
    """Return the connection of a Ray worker, of a serial run or of an xdist worker."""
    ray_session: Any = config.pluginmanager.get_plugin(RAY_SESSION)
    if ray_session is not None:
        return cast(Connection, ray_session.connection)
    if controller is not None:
        return local_connection(controller.handle, "main")
    return _connect_xdist_worker(config)


def _connect_xdist_worker(config: pytest.Config) -> Connection:
    worker_input: Any = config.workerinput  # type: ignore[attr-defined]
    channel = worker_input[CHANNEL]
    mapper = None
    if ROOT in worker_input:
        from pytest_policyeval.plugin.remote.xdist_worker import RemotePathMapper

        mapper = RemotePathMapper(config.rootpath, worker_input[ROOT], worker_input["testrunuid"])
        config.pluginmanager.register(mapper)

    def send(message: Message) -> None:
        messages = [message]
        if mapper is not None:
            messages = mapper.translated(message)
        for each in messages:
            if not connection.stopped:
                channel.send(pickle.dumps(each))

    connection = Connection(send)
    channel.setcallback(
        lambda packed: connection.receive(pickle.loads(packed)),
        endmarker=pickle.dumps(Fail("the pytest process that started this worker is gone.")),
    )
    return connection


def make_dispatcher(config: pytest.Config, controller: Controller | None, collection: Collection) -> Dispatcher | None:
    """Return what has the batches simulated on Ray, or None where this process simulates them."""
    settings = read_settings(config)
    if controller is None or not settings.get("ray") or config.pluginmanager.has_plugin(RAY_SESSION):
        return None
    from pytest_policyeval.plugin.ray.dispatcher import RayDispatcher

    return RayDispatcher(config, settings, controller, collection)
