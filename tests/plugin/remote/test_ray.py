"""--policy-ray, on a real cluster on loopback whose workers cannot see the project."""

import os
import secrets
import shutil
import signal
import sys
from pathlib import Path

import pytest
from machines import free_port, processes_with, results_of, wait_until, write_rail
from toys import RULE

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.plugin.ray import project_files
from pytest_policyeval.plugin.ray.driver import capacity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Logs each runner and each batch, and runs the test's `trouble` first.
LOGGED = """
import os, signal, time

def log(text):
    with open(os.environ["EVENTS"], "a") as file:
        file.write(f"{text} {os.getpid()}\\n")

def first_time(name):
    try:
        os.mkdir(os.environ["EVENTS"] + name)
    except FileExistsError:
        return False
    return True

class Logged(Solves):
    def __init__(self):
        self.count = 87
        log("loaded")

    def reset(self, seeds):
        super().reset(seeds)
        log(seeds[0])
        trouble(seeds[0])
"""


def troubled(project, trouble, events, *flags, **variables):
    project.write("test_eval.py", RULE, LOGGED, trouble)
    return project.start("--policy=test_eval:Logged", "--policy-batch=10", *flags, EVENTS=str(events), **variables)


def logged(events):
    return [line.split() for line in events.read_text().splitlines()] if events.exists() else []


def test_a_cluster_with_none_of_the_files_gives_the_serial_results(cluster, remote):
    write_rail(remote)
    # The policy lies outside the project, and so does a package that the rule's fixture needs.
    outside = shutil.copytree(remote.path / "run", remote.path.parent / "elsewhere" / "run")
    remote.write("../library/shifts/__init__.py", "ZERO = 0")
    with open(remote.path / "conftest.py", "a") as file:
        file.write("import sys\nsys.path.append(os.path.dirname(__file__) + '/../library')\nimport shifts\n")
    flags = f"--policy={outside}:latest", "--line=0.5", "--policy-traces", "--policy-record=1", "--junitxml=junit.xml"
    variables = {"LINE_SHIFT": "0.1", **cluster.variables}

    assert remote.run(*flags, **variables).code == 0
    expected = results_of(remote)
    shutil.rmtree(remote.results)
    run = remote.run(*flags, cluster.flag, **variables)
    assert run.code == 0
    assert results_of(remote) == expected
    assert {"traces/Rail/baseline/episode-23/physics.jsonl"} < expected[1].keys()
    assert any(name.endswith(".mcap") for name in expected[1])
    assert [notice["kind"] for notice in remote.evaluation()["notices"]].count("unreadable stamp") == 1
    assert run.says(" > 0.6", "EvalTool Lines: 49.0")


@pytest.mark.slow
def test_a_stored_baseline_is_paired_with_a_cluster_at_other_paths(cluster, remote):
    write_rail(remote)
    flags = "--policy=run:latest", "--line=0.5", "--policy-record=0"
    variables = {"LINE_SHIFT": "0.1", **cluster.variables}
    assert remote.run(*flags, "--policy-out=main", **variables).code == 0
    run = remote.run(*flags, "--compare=main/report.json", cluster.flag, **variables)
    assert (run.code, run.says("main/report.json: in the rules, the content of its lock. If")) == (0, True)
    evaluation = remote.evaluation()
    assert evaluation["baseline"]["rate"] == evaluation["result"]["rate"]


def test_batches_run_side_by_side_on_kept_runners_and_a_lost_workers_batch_counts_once(cluster, remote, tmp_path):
    trouble = """
    def trouble(first):
        # Neither of the first two batches can end until the other has begun.
        while len({line.split()[1] for line in open(os.environ["EVENTS"]) if line[0].isdigit()}) < 2:
            time.sleep(0.01)
        if first == 40 and first_time("killed"):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
    """
    flags = (cluster.flag, "--policy-spot-check=off")
    assert troubled(remote, trouble, tmp_path / "events", *flags, **cluster.variables).wait().code == 0
    assert [(int(row["episode"]), row["success"]) for row in remote.rows()] == [
        (number, "true" if number < 87 else "false") for number in range(100)
    ]
    events = logged(tmp_path / "events")
    assert sorted(int(what) for what, _ in events if what != "loaded") == sorted([*range(0, 100, 10), 40])
    assert sorted(pid for what, pid in events if what == "loaded") == sorted({pid for _, pid in events})


@pytest.mark.slow
def test_a_batch_that_kills_every_worker_ends_the_run(cluster, remote):
    deadly = """
    @pytest.fixture(scope="module", autouse=True)
    def deadly():
        if "CLUSTER" in os.environ:
            os.kill(os.getpid(), 9)
    """
    remote.write("test_eval.py", RULE, deadly)
    run = remote.run("--policy=noop", "--episodes=10", cluster.flag, **cluster.variables)
    assert run.code == 2
    assert run.says("3 Ray workers in turn were lost while they ran the batch of episodes 0 to 9", "signal 9")
    assert not remote.has_report()


def test_an_error_reads_as_in_a_serial_run_and_is_not_tried_again(cluster, remote, tmp_path):
    def error(*flags):
        trouble = "def trouble(first): 1 / 0"
        run = troubled(remote, trouble, tmp_path / "events", "--episodes=10", *flags, **cluster.variables).wait()
        assert run.code == 2
        return run.output.partition("ERROR: ")[2].partition("\n=")[0]

    serial = error()
    assert "ZeroDivisionError" in serial
    assert f'File "{remote.path}/test_eval.py"' in serial
    assert error(cluster.flag) == serial
    assert [what for what, _ in logged(tmp_path / "events")] == ["loaded", "0"] * 2


@pytest.mark.slow
def test_a_batch_that_hangs_times_out(cluster, remote, tmp_path):
    flags = cluster.flag, "--episodes=10", "--policy-timeout=3"
    run = troubled(remote, "def trouble(first): time.sleep(600)", tmp_path / "events", *flags, **cluster.variables)
    assert run.wait().says("the batch of episodes 0 to 9 of Slider timed out", "time.sleep(600)")
    assert run.process.exitcode == 2


def test_a_worker_with_another_library_is_refused(cluster, remote):
    remote.write("test_eval.py", RULE)
    remote.write("older/mujoco-1.0.dist-info/METADATA", "Name: mujoco\nVersion: 1.0")
    remote.write("conftest.py", "import os, sys\nif 'CLUSTER' in os.environ: sys.path.insert(0, 'older')")
    run = remote.run("--policy=noop", "--episodes=10", cluster.flag, **cluster.variables)
    assert run.code == 2
    assert run.says("the Ray worker on", "has mujoco 1.0, but this machine has")


def test_a_cluster_without_the_gpu_that_is_asked_for_is_refused(cluster, remote):
    remote.write("test_eval.py", RULE)
    run = remote.run("--policy=noop", "--policy-device=cuda", cluster.flag, **cluster.variables)
    assert run.code == 2
    assert run.says("the device is cuda, but no node of the Ray cluster has a GPU")


def listening_at(pids):
    """The hexadecimal addresses of these processes' listening sockets."""
    sockets = {os.readlink(link) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_local_listens_only_on_loopback_and_ctrl_c_leaves_nothing_behind(project, tmp_path):
    events, mark = tmp_path / "events", secrets.token_hex(8)
    (scratch := tmp_path / "scratch").mkdir()
    trouble = "def trouble(first): time.sleep(600)"
    # Ray writes its processes' titles over the start of their environment unless it is told not to.
    variables = {"RUN": mark, "TMPDIR": str(scratch), "SPT_NOENV": "1"}
    running = troubled(project, trouble, events, "--policy-ray=local", "--episodes=10", **variables)
    wait_until(lambda: len(logged(events)) == 2 or not running.process.is_alive())
    pids = processes_with(f"RUN={mark}")
    commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids]
    addresses = listening_at(pids)
    os.killpg(running.process.pid, signal.SIGINT)
    run = running.wait()

    assert (run.code, run.says("cancelled by SIGINT")) == (2, True)
    assert any("raylet" in command for command in commands)
    # It is the API server that asks the clouds' metadata addresses.
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert addresses
    assert addresses <= {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
    wait_until(lambda: not processes_with(f"RUN={mark}"), 10)
    assert list(scratch.glob("policyeval-*")) == []


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--policy-ray=127.0.0.1:{port}"], "no Ray cluster answers at 127.0.0.1:"),
        (["--policy-ray=head"], "must be local, auto or the head node's HOST:PORT"),
        (["--policy-ray=local", "-n", "2"], "two ways to spread the same batches"),
        (["--policy-ray=local"], "with its [ray] extra"),
    ],
)
def test_what_cannot_work_is_refused_at_once(project, flags, phrase):
    project.write("test_eval.py", RULE)
    if "extra" in phrase:
        project.write("conftest.py", "import sys\nsys.modules['ray'] = None")
    run = project.run("--policy=noop", *(flag.format(port=free_port()) for flag in flags))
    assert run.code == 2
    assert run.says(phrase)


def test_workers_are_counted_by_node_and_take_a_gpu_for_cuda():
    nodes = [{"CPU": 8.0, "GPU": 2.0}, {"CPU": 3.0}, {"GPU": 4.0}]
    assert capacity(nodes, 1, "cpu") == (11, 0)
    assert capacity(nodes, 2, "cpu") == (5, 0)
    assert capacity(nodes, 1, "cuda") == capacity(nodes, 1, None) == (2, 1)
    assert capacity(nodes[1:], 1, None) == (3, 0)
    with pytest.raises(PolicyEvalError, match="no node of the Ray cluster has a CPU"):
        capacity(nodes[2:], 1, None)
    with pytest.raises(PolicyEvalError, match="lower --policy-threads"):
        capacity(nodes, 9, None)


def test_the_copy_has_links_and_side_files_but_no_secrets_or_installed_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(project_files, "_CHUNK_BYTES", 2**19)
    large = bytes(range(256)) * 5000
    files = {
        **dict.fromkeys(("project/.env", "project/env/pyvenv.cfg", "project/out/report.json", "runs/a/b/deep"), b"no"),
        **dict.fromkeys(("project/hand.STL", "project/demos.npz", "runs/weights.bin", "runs/other.pt"), large),
        "project/task.py": b"code",
        "runs/policy.onnx": b"..weights.bin..",
        "runs/params/agent.yaml": b"elu",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "project/best.onnx").symlink_to("../runs/policy.onnx")
    (tmp_path / "project/loop").symlink_to(".")
    builder, copy = project_files.ManifestBuilder([tmp_path / "project/out"]), str(tmp_path / "copy")
    builder.add_code(tmp_path / "project")
    builder.add_checkpoint(tmp_path / "project/best.onnx")
    builder.manifest.create_empty_copy(copy)
    for chunk in project_files.read_chunks(builder.manifest.sent_at_start):
        project_files.write_chunk(chunk, copy)

    root = Path(copy + str(tmp_path))
    assert {name: (root / name).read_bytes() for name in files if (root / name).exists()} == {
        **{
            name: files[name]
            for name in ("project/hand.STL", "project/task.py", "runs/policy.onnx", "runs/weights.bin")
        },
        **dict.fromkeys(("project/demos.npz", "runs/other.pt", "runs/params/agent.yaml"), b""),
    }
    assert (root / "project/best.onnx").resolve() == root / "runs/policy.onnx"
