"""Fixtures that every test may use, and the marks that `make test-fast` leaves out."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock
from harness import Project

# A test gets a mark if it uses one of these fixtures, even through another fixture.
MARKED_FIXTURES = {
    "starts_pytest": {
        "project",
        # Each of these runs a project once, for all the tests of its file.
        "cartpole",
        "finished",
        "plain",
        "real",
        "regressed",
        "repository",
        "serial",
        "stamped",
    },
    "browser": {"browser"},
    "ssh": {"ssh_config"},
    "warp": {"warp"},
}

# A test gets a mark if its id, below tests/, starts with one of these.
MARKED_PATHS = {
    "starts_pytest": ["plugin/remote/", "plugin/test_unused.py"],
    "ray": ["plugin/remote/test_ray.py", "verify/test_verify.py::test_it_runs_where_pytest_was_started_with_ray"],
    "warp": ["project/test_warp_examples.py", "tasks/test_warp"],
}


# The marks must be in place before `-m` selects by them.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark, fixtures in MARKED_FIXTURES.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(mark)
        for mark, paths in MARKED_PATHS.items():
            if item.nodeid.removeprefix("tests/").startswith(tuple(paths)):
                item.add_marker(mark)


def pytest_runtest_setup(item):
    if item.get_closest_marker("warp") and find_spec("mujoco_warp") is None:
        pytest.skip("needs MuJoCo Warp")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Libraries that tests call directly leave files in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    """An empty folder in which to run pytest as a user would."""
    return Project(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A Ray cluster."""
    from ray_cluster import running_cluster

    with running_cluster(tmp_path_factory.mktemp("controller"), tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def remote(cluster, tmp_path):
    """A project that the cluster cannot see."""
    (cluster.folder / tmp_path.name).mkdir()
    return Project(cluster.folder / tmp_path.name)


@pytest.fixture(scope="module")
def browser():
    # The environments of the heavy libraries have no Playwright.
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def warp(request, tmp_path_factory):
    """Keywords for `evaluate`. One of xdist's workers compiles most kernels, and the others find them in the cache."""
    config = pytest.importorskip("warp").config
    from warp_toys import QUICK_COMPILING, Measured, push

    from pytest_policyeval import evaluate

    options = {"engine": "warp", "device": request.param}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUICK_COMPILING.items():
            patch.setattr(config, name, value)
        with FileLock(tmp_path_factory.getbasetemp().parent / "warp.lock"):
            evaluate(push, Measured(), episodes=1, batch=4, **options)
        yield options


@pytest.fixture(scope="session")
def reference_data():
    """A folder of outside files that are not part of the project. See docs/development.md."""
    folder = os.environ.get("POLICYEVAL_REFERENCE_DATA")
    if not folder:
        pytest.skip("POLICYEVAL_REFERENCE_DATA is not set")
    return Path(folder).absolute()
