"""The recipes of docs/trackers.md, run offline and read back with each library's own reader."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from tracker_recipes import TRACKERS, recipes_of

# Two that differ only in what MLflow refuses, and one that reads as a path.
NAMES = ("tilt < 0.5°", "tilt > 0.5°", "../m//s")
IN_MLFLOW = ("tilt _3c_ 0.5_b0_", "tilt _3e_ 0.5_b0_", "_2e_./m/_2f_s")
RULE = f"""
from toys import Slider, Solves

def test_balances(episode):
    for value, name in enumerate({NAMES}):
        episode.metric(name, value)
    episode.check("v > 0 (m/s)", episode.final["v"] > 0)
"""
TRAINER = """
model, task = Solves(0), Slider()

def train_a_little(model):
    model.count += 30
"""
MARKER = """
import pytest

pytestmark = pytest.mark.policyeval(task={"slider": Slider()}, policy=Solves(87))
test_balances = pytest.mark.success_rule(test_balances)
"""


# Each reader returns {name: {step: value}}.
def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = (folder / "tensorboard").iterdir()
    events = EventAccumulator(str(run)).Reload()
    return {name: {each.step: each.value for each in events.Scalars(name)} for name in events.Tags()["scalars"]}


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs(["0"])
    assert run.info.status == "FINISHED"
    if (folder / "conftest.py").exists():
        assert [each.path for each in client.list_artifacts(run.info.run_id)] == ["report.html"]
        assert run.data.tags["step"] == "5000"
    return {
        name: {each.step: each.value for each in client.get_metric_history(run.info.run_id, name)}
        for name in run.data.metrics
    }


def read_wandb(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", file, "--keys=*"]
    history = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {name: {row["_step"]: row[name] for row in history["rows"]} for name in history["keys"]}


LIBRARIES = {
    "TensorBoard": ("tensorboard", read_tensorboard),
    "MLflow": ("mlflow", read_mlflow),
    "Weights & Biases": ("wandb", read_wandb),
}


@pytest.fixture(params=TRACKERS)
def tracker(request, project, tmp_path, monkeypatch):
    """A tracker's name. It stores only below the test's folder, and reports to nobody."""
    library, _ = LIBRARIES[request.param]
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    variables = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    project.write("mlflow_names.py", recipes_of(request.param).mlflow_names)
    return request.param


def logged_by(tracker, folder, prefix, step):
    """Read everything back, and check that each awkward name has its own value."""
    _, read = LIBRARIES[tracker]
    logged = read(folder)
    names = IN_MLFLOW if tracker == "MLflow" else NAMES
    assert [logged[f"{prefix}metrics/{name}/mean"][step] for name in names] == [0, 1, 2]
    return logged


def test_from_training_code(tracker, project):
    project.write("train.py", RULE, TRAINER, recipes_of(tracker).training.replace("range(100)", "range(2)"))
    subprocess.run([sys.executable, "train.py"], cwd=project.path, check=True)
    logged = logged_by(tracker, project.path, "", step=1)
    assert logged["success/rate"] == pytest.approx({0: 0.3, 1: 0.6})
    (check,) = [name for name in logged if name.startswith("checks/v")]
    assert logged[check] == logged["success/rate"]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["-n2", "--require-success=0.99"], 1),
        (["--policy-early-stop", "--require-success=0.2", "--policy-batch=10"], 0),
    ],
    ids=["a failed gate under xdist", "an early stop"],
)
def test_from_the_hook(tracker, project, flags, code):
    project.write("conftest.py", recipes_of(tracker).conftest)
    project.write("test_eval.py", RULE, MARKER)
    run = project.run("--policy-tag=step=5000", *flags)
    assert (run.code, run.says("pytest_policyeval_finished failed")) == (code, False)
    evaluation = project.evaluation()
    assert evaluation["stopped_early"] == ("--policy-early-stop" in flags)
    logged = logged_by(tracker, project.path, "slider/", step=5000)
    for key in ("rate", "low", "high"):
        stated = evaluation["result"][key]
        expected = None if stated is None else {5000: pytest.approx(stated)}
        assert logged.get(f"slider/success/{key}") == expected
