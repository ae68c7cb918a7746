import os
from pathlib import Path

import pytest
from harness import Project


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Libraries that tests call directly leave files in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    """An empty folder in which to run pytest as a user would."""
    return Project(tmp_path)


@pytest.fixture(scope="session")
def reference_data():
    """A folder of outside files that are not part of the project. See docs/development.md."""
    folder = os.environ.get("POLICYEVAL_REFERENCE_DATA")
    if not folder:
        pytest.skip("POLICYEVAL_REFERENCE_DATA is not set")
    return Path(folder).absolute()
