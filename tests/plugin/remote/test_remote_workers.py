"""xdist's workers on other machines: a real sshd and execnet's socket servers, on loopback, with no shared files."""

import getpass
import os
import shutil
import subprocess
from importlib import metadata

import pytest
from harness import PLUGINS_OFF, Project, environment
from machines import can_hide, free_port, python_without, results_of, serving, write_rail

from pytest_policyeval import PolicyEvalError
from pytest_policyeval.plugin.remote.consistency import ConsistencyCheck, Installed
from pytest_policyeval.policies.references.resolve import locate
from pytest_policyeval.schema.messages import Agree, Describe
from pytest_policyeval.schema.plan import EvaluationPlan, RunPlan
from pytest_policyeval.schema.setup import PolicySetup, Setup

FLAGS = "--policy=run:latest", "--line=0.6", "--policy-traces", "--policy-record=1"
# Filming is tested elsewhere, and takes seconds.
NO_FILM = {"MUJOCO_GL": "disable"}


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("sshd or ssh is not installed")
    if os.getuid() == 0:
        # Debian's sshd wants this when it runs as root. Its service would make it.
        os.makedirs("/run/sshd", exist_ok=True)
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f'SetEnv MUJOCO_GL=disable PYTHONDONTWRITEBYTECODE=1 HOME={folder} "PYTEST_ADDOPTS={PLUGINS_OFF}"\n'
    )
    (folder / "client").write_text(
        f"Host robot\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    with serving([sshd, "-D", "-e", "-f", folder / "server"], folder / "log", "Server listening"):
        yield folder / "client"


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("serial"))
    write_rail(project)
    assert project.run(*FLAGS, **NO_FILM).code == 0
    expected = results_of(project)
    assert any(name.endswith(".mcap") for name in expected[1])
    assert sum(name.endswith("physics.jsonl") for name in expected[1]) == 48
    shutil.rmtree(project.results)
    return project, expected


class Machines:
    def __init__(self, project, folder):
        self.project, self.folder = project, folder
        self.python = python_without(project.path, folder / "python")

    def checkout(self, name):
        return shutil.copytree(self.project.path, self.folder / name, ignore=shutil.ignore_patterns("policyeval-*"))

    def over_ssh(self, config, folder):
        return f"--tx=ssh=robot//ssh_config={config}//python={self.python}//chdir={folder}"

    def local(self, folder):
        return f"--tx=popen//python={self.python}//chdir={folder}"


@pytest.fixture
def machines(serial, tmp_path):
    return Machines(serial[0], tmp_path)


def test_workers_cannot_see_the_controllers_files(machines):
    if not can_hide():
        pytest.skip("there are no mount namespaces here")
    listing = [machines.python, "-c", "import os, sys; print(os.listdir(sys.argv[1]))", machines.project.path]
    assert subprocess.check_output(listing, text=True) == "[]\n"


def test_an_ssh_and_a_socket_worker_with_checkouts_of_their_own_give_the_serial_results(serial, machines, ssh_config):
    project, expected = serial
    port, first, second = free_port(), machines.checkout("first"), machines.checkout("deeper/second")
    server = [machines.python, "-u", "-m", "execnet.script.socketserver", f"127.0.0.1:{port}"]
    options = {"cwd": machines.folder, "env": environment(**NO_FILM)}
    with serving(server, machines.folder / "log", "Accept loop", **options):
        workers = machines.over_ssh(ssh_config, first), f"--tx=socket=127.0.0.1:{port}//chdir={second}"
        run = project.run(*FLAGS, "-d", "-v", *workers)
        assert run.code == 0
        assert results_of(project) == expected
        again = project.run(*FLAGS, "-d", workers[1])
    assert (again.code, again.says("it has served a run before")) == (2, True)
    assert run.says("[gw0] [", "[gw1] [", "EvalTool Lines: 49.0")
    assert not (first / "policyeval-results").exists()


@pytest.mark.slow
def test_rsyncdir_copies_the_project_to_a_worker_that_has_nothing(serial, machines, ssh_config, pytestconfig):
    project, expected = serial
    if not hasattr(pytestconfig.option, "rsyncdir"):
        pytest.skip("this xdist copies no files")
    worker = machines.over_ssh(ssh_config, machines.folder / "empty")
    assert project.run(*FLAGS, "-d", worker, "--rsyncdir=.").code == 0
    assert results_of(project) == expected


@pytest.mark.parametrize(
    ("name", "content", "phrases"),
    [
        ("run/model_2.pt", None, ["on worker gw0 (robot): the checkpoint run/model_2.pt could not be read"]),
        ("run/model_2.pt", "0", ["on worker gw0 (robot): workers disagree on", "model_2.pt: its SHA-256 is"]),
        ("toys.py", "Slider.time_limit = 2.0", ["worker gw0 (robot) has a different", "toys.py than this machine"]),
    ],
    ids=["missing", "different", "other code"],
)
def test_even_a_lone_worker_must_have_what_the_controller_has(machines, ssh_config, name, content, phrases):
    checkout = machines.checkout("checkout")
    if content is None:
        (checkout / name).unlink()
    else:
        with open(checkout / name, "a") as file:
            file.write(content)
    run = machines.project.run("--policy=run:latest", "-d", machines.over_ssh(ssh_config, checkout))
    assert run.code == 2
    assert run.says(*phrases)
    assert not machines.project.has_report()


def test_a_worker_must_have_the_controllers_stamp_and_side_files(machines):
    here, there, check = machines.project.path, machines.checkout("checkout"), ConsistencyCheck()

    def agree(key, mine):
        return check.checked("gw0", Agree(key.replace(str(there), str(here)), mine), None).proposal

    source = locate("run/model_2.pt", there, "Rail", agree)
    plan = RunPlan((EvaluationPlan("Rail", "Rail", 1, 1, 0, (), {"policy": source.plan}),))
    setup = Setup(None, {"policy": PolicySetup("any", files={"statistics.npy": "another hash"})})
    with pytest.raises(PolicyEvalError, match=r"gw0 has a different .*statistics\.npy"):
        check.checked("gw0", Describe("Rail", setup), plan)
    (there / "run/model_2.pt.stamp.json").unlink()
    with pytest.raises(PolicyEvalError, match=r"stamp\.json: its SHA-256 is none here"):
        locate("run/model_2.pt", there, "Rail", agree)


def test_workers_may_have_another_build_of_torch_than_the_controller_but_not_than_each_other():
    check, release = ConsistencyCheck(), metadata.version("torch").partition("+")[0]
    check.checked("gw0", Installed({"torch": f"{release}+cu128"}, {}), None)
    with pytest.raises(PolicyEvalError, match=r"gw1 has torch .*cu130, but gw0 has .*cu128"):
        check.checked("gw1", Installed({"torch": f"{release}+cu130"}, {}), None)


def test_a_path_that_xdist_cannot_pass_on_is_refused_with_the_way_round(machines):
    run = machines.project.run("test_eval.py", "--policy=noop", "-d", machines.local(machines.folder))
    assert run.code == 2
    assert run.says("-o testpaths=test_eval.py")
    assert not run.says("INTERNALERROR")
