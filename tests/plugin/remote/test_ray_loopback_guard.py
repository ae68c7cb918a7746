"""--policy-ray=local is refused if the private parts of Ray that keep it on loopback have changed.

These tests use a mock of Ray that opens no socket, so a guard that fails here exposes nothing.
"""

import sys
from types import ModuleType

import pytest
from toys import RULE

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.plugin.ray.local_cluster import start_local

MOCK_RAY = {
    "ray": """
__version__ = "99.0"
events = []
""",
    "ray._private.ray_constants": """
import os
ENABLE_RAY_CLUSTER = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] != "0"
""",
    "ray._private.parameter": """
class RayParams:
    def __init__(
        self, node_ip_address=None, num_cpus=None, temp_dir=None, object_store_memory=None,
        include_dashboard=None, include_log_monitor=None, no_monitor=None,
        dashboard_agent_listen_port=None, **others,
    ):
        self.address = node_ip_address
""",
    "ray._private.node": """
from ray import events

class Node:
    def __init__(self, ray_params, head=False, shutdown_at_exit=True, spawn_reaper=True):
        events.append("started")
        self.node_ip_address = ray_params.address
        self.gcs_address = f"{ray_params.address}:6379"
        self.start_head_processes()

    def start_head_processes(self):
        self.start_api_server(include_dashboard=False)

    def start_api_server(self, include_dashboard):
        events.append("API server")

    def kill_all_processes(self, check_alive, wait):
        events.append("killed")
""",
}


@pytest.fixture
def install_ray(monkeypatch):
    """Give a function that installs the mock with one text replaced, and returns its events."""
    # start_local sets these for the whole process. This has them restored afterwards.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

    def install(old="", new=""):
        assert any(old in source for source in MOCK_RAY.values())
        for name, source in MOCK_RAY.items():
            module = ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(source.replace(old, new), vars(module))
        return sys.modules["ray"].events

    return install


def test_an_unchanged_ray_starts_on_loopback_without_its_api_server(install_ray, tmp_path):
    events = install_ray()
    assert start_local(str(tmp_path), 1).gcs_address == "127.0.0.1:6379"
    assert events == ["started"]


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("class Node", "class HeadNode", "no ray._private.node.Node"),
        ("class RayParams", "class Params", "no ray._private.parameter.RayParams"),
        ("start_api_server", "start_dashboard", "no start_api_server method"),
        ("self.start_api_server(include_dashboard=False)", "events.append('API server')", "does not call"),
        ("start_head_processes", "start_head", "does not call"),
        ("node_ip_address=None", "address=None", "takes no node_ip_address"),
        ("include_dashboard=None", "dashboard=None", "takes no include_dashboard"),
        ("spawn_reaper", "reaper", "takes no spawn_reaper"),
        ("ENABLE_RAY_CLUSTER", "MULTI_NODE", "no ray._private.ray_constants.ENABLE_RAY_CLUSTER"),
        ('!= "0"', '!= "never"', "ignores RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
    ],
)
def test_a_changed_ray_is_refused_before_anything_starts(install_ray, tmp_path, old, new, finding):
    events = install_ray(old, new)
    with pytest.raises(PolicyEvalError, match=f"Ray 99.0 cannot be kept on loopback: .*{finding}"):
        start_local(str(tmp_path), 1)
    assert events == []


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("self.start_head_processes()", "pass", "started without calling start_api_server"),
        ("= ray_params.address", "= 'elsewhere'", "node took the address elsewhere"),
        ("{ray_params.address}", "elsewhere", "control service took the address elsewhere"),
    ],
)
def test_a_node_that_starts_differently_is_killed_and_refused(install_ray, tmp_path, old, new, finding):
    events = install_ray(old, new)
    with pytest.raises(PolicyEvalError, match=finding):
        start_local(str(tmp_path), 1)
    assert events == ["started", "killed"]


def test_a_run_is_refused_and_never_falls_back_on_ray_init(project, tmp_path):
    package, called = tmp_path / "upgraded" / "ray", tmp_path / "init was called"
    package.mkdir(parents=True)
    source = f"__version__ = '99.0'\ndef init(*args, **kwargs): open({str(called)!r}, 'w').close()\n"
    (package / "__init__.py").write_text(source)
    project.write("test_eval.py", RULE)

    run = project.run("--policy=noop", "--policy-ray=local", PYTHONPATH=str(package.parent))

    assert run.code == 2
    assert run.says("--policy-ray=local is refused, because Ray 99.0 cannot be kept on loopback", "Install ray==")
    assert not called.exists()
    assert not project.has_report()
