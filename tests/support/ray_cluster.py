"""A real Ray cluster on loopback, whose workers cannot see the projects that use it."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from machines import python_without, serving

from pytest_policyeval.plugin.ray.processes import end_session

HEAD = """
import sys
from pytest_policyeval.plugin.ray.local_cluster import start_local
node = start_local(sys.argv[1], 2)
print("up at", node.gcs_address, flush=True)
sys.stdin.read()
"""


class Cluster(NamedTuple):
    # The folder that its workers cannot see.
    folder: Path
    flag: str
    variables: dict


@contextmanager
def running_cluster(hidden, own):
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "MUJOCO_GL": "disable"}
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as sockets:
        command = [python_without(hidden, own / "python"), "-c", HEAD, sockets]
        options = {"cwd": own, "env": {**os.environ, **variables, "CLUSTER": "1"}, "start_new_session": True}
        with serving(command, own / "log", "up at", **options) as head:
            address = (own / "log").read_text().partition("up at")[2].split()[0]
            yield Cluster(hidden, f"--policy-ray={address}", variables)
            end_session(head.pid)
