"""policyeval init, in the checkout and from an installed copy."""

import errno
import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import gymnasium
import pytest
from harness import ROOT, environment

from pytest_policyeval.cli import init
from pytest_policyeval.cli.main import main

EXAMPLE = ROOT / "examples" / "cartpole"
COPIED = ("cartpole.py", "cartpole.xml", "new.pt", "new.pt.stamp.json", "old.pt", "old.pt.stamp.json")


def commands(capsys):
    return [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("    pytest")]


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_is_the_cartpole(folder):
    assert sorted(os.listdir(folder)) == [*COPIED, "test_cartpole.py"]
    assert [name for name in COPIED if (folder / name).read_bytes() != (EXAMPLE / name).read_bytes()] == []
    assert not any(path.is_symlink() for path in folder.iterdir())
    checkpoints = ', policy="new.pt", compare="old.pt"'
    before, found, after = (folder / "test_cartpole.py").read_text().partition(checkpoints)
    assert (found, before + after) == (checkpoints, (EXAMPLE / "test_cartpole.py").read_text())


@pytest.mark.parametrize(("name", "argument"), [("a b/ünï's", "a b/ünï's"), ("-x", "./-x"), (".", ".")])
def test_it_writes_the_cartpole_and_says_how_to_run_it(name, argument, capsys):
    assert main(["init", "--", name]) == 0
    assert_is_the_cartpole(Path(name))
    assert commands(capsys) == [[argument], [argument, "--policy-verify"]]


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("nowhere")])
@pytest.mark.parametrize(
    ("name", "flags"), [("old.pt", []), ("test_cartpole_v1.py", ["--env=CartPole-v1"])], ids=["cartpole", "env"]
)
def test_it_writes_nothing_if_a_file_is_in_the_way(make, name, flags, capsys):
    make(Path(name))
    before = everything_in(".")
    assert main(["init", ".", *flags]) == 2
    assert f"has {name} already, so nothing was written" in capsys.readouterr().err
    assert everything_in(".") == before


def test_a_write_that_fails_takes_back_the_others(monkeypatch, capsys):
    def open_until_full(path, mode):
        if path.name == "old.pt":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return open(path, mode)

    Path("mine").mkdir()
    monkeypatch.setattr(init, "open", open_until_full, raising=False)
    assert main(["init", "mine/new/deeper"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert everything_in(".") == {Path("mine"): False}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([""], "DIR was given no value"),
        (["new", "--env="], "--env was given no value"),
        (["file/new"], "file could not be made"),
        (["new", "--env=CartPol-v1"], "Did you mean: `CartPole`? For one that a package registers, write module:ID"),
        (["new", "--env=no_such_module:Thing-v0"], "No module named 'no_such_module'"),
    ],
)
def test_bad_arguments_are_refused(arguments, says, capsys):
    Path("file").touch()
    assert main(["init", *arguments]) == 2
    assert says in capsys.readouterr().err
    assert os.listdir() == ["file"]


def test_the_test_for_an_environment_runs_as_it_is(project, monkeypatch, capsys):
    """One with a reward threshold, and one with neither that nor a time limit, which a module registers."""
    project.write("mine.py", "import gymnasium, toys", "gymnasium.register('my/Counter-v0', toys.Counter)")
    monkeypatch.chdir(project.path)
    monkeypatch.syspath_prepend(project.path)
    try:
        assert main(["init", "first", "--env=CartPole-v1"]) == main(["init", ".", "--env=mine:my/Counter-v0"]) == 0
    finally:
        gymnasium.registry.pop("my/Counter-v0", None)
        sys.modules.pop("mine", None)
    assert "EDIT" in capsys.readouterr().out
    assert "episode.total_reward >= 475.0" in Path("first/test_cartpole_v1.py").read_text()
    assert 'GymTask("mine:my/Counter-v0", max_steps=1000)' in Path("test_my_counter_v0.py").read_text()
    assert project.run("--episodes=10").code == 0
    assert {
        each["task"]: (each["result"]["checkpoint"]["reference"], each["result"]["checks"])
        for each in project.report()["evaluations"]
    } == {
        "CartPole-v1": ("random", {"earned enough": {"count": 0, "n": 10}}),
        # It truncates after five steps, which is not its time limit.
        "my/Counter-v0": ("random", {"lasted": {"count": 0, "n": 10}}),
    }


def run(*words, cwd=None):
    variables = {name: value for name, value in environment().items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(words, cwd=cwd, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a build reads of the working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pytest_policyeval", "examples"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, as one for release is."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package(wheel, repository):
    files = [path for path in (repository / "pytest_policyeval").rglob("*") if path.is_file()]
    assert {".html", ".css", ".js", ".json", ".typed", ".in"} <= {path.suffix for path in files}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    expected = {path.relative_to(repository).as_posix(): path.read_bytes() for path in files}
    assert sorted(packed) == sorted(expected)
    assert [name for name in expected if packed[name] != expected[name]] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_writes_a_starter_that_runs(source, request, repository, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin" / "python", home.glob("lib/python*/site-packages")
    # The dependencies are borrowed. An editable install of the checkout is a .pth file there, which is not read.
    borrowed = [entry for entry in sys.path if entry in site.getsitepackages() or entry.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    what = request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir", "--no-compile"
    run(python, "-m", "pip", "--isolated", "install", "--disable-pip-version-check", *flags, what)

    run(home / "bin" / "policyeval", "init", "starter")
    assert_is_the_cartpole(tmp_path / "starter")
    (tmp_path / "starter" / "conftest.py").write_text(
        "import json, pathlib, sys\n"
        "def pytest_unconfigure():\n"
        "    ours = [each.__file__ for name, each in sys.modules.items() if name.startswith('pytest_policyeval')]\n"
        "    pathlib.Path('modules.json').write_text(json.dumps(ours))\n"
    )
    run(python, "-m", "pytest", "starter")
    (evaluation,) = json.loads(Path("policyeval-results/report.json").read_text())["evaluations"]
    assert [evaluation[side]["checkpoint"]["reference"] for side in ("result", "baseline")] == ["new.pt", "old.pt"]
    assert (evaluation["comparison"]["verdict"], evaluation["notices"]) == ("better", [])
    assert "CartPole" in Path("policyeval-results/report.html").read_text()
    modules = json.loads(Path("modules.json").read_text())
    assert {Path(file).is_relative_to(packages) for file in modules} == {True}
