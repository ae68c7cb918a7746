"""The tutorial, followed in order: its files are saved, its commands are run, and they print what it shows."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from doc_pages import SEARCH_TUTORIAL, TUTORIAL, WALKING_TUTORIAL
from harness import ROOT, Outcome, environment, slow

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


@dataclass
class Command:
    words: list[str]
    shown: list[str] = field(default_factory=list)
    code: int = 0


def commands_in(block):
    """Read a console block. A command must exit with 0, unless `echo $?` after it shows another code."""
    commands = []
    lines = iter(block.splitlines())
    for line in lines:
        if line == "$ echo $?":
            commands[-1].code = int(next(lines))
        elif line.startswith("$ "):
            commands.append(Command(shlex.split(line[2:])))
        else:
            commands[-1].shown.append(" ".join(line.split()))
    return commands


def run(project, program, *arguments):
    if program == "pytest":
        return project.run(*arguments)
    words = [Path(sys.executable).with_name(program), *arguments]
    done = subprocess.run(words, cwd=project.path, env=environment(), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return Outcome(done.returncode, done.stdout + done.stderr)


def follow(project, page, blocks):
    for language, file_name, block in blocks:
        if file_name:
            project.write(file_name, block)
            continue
        assert language == "console", f"{page.name} has a block that is neither saved nor run"
        for command in commands_in(block):
            outcome = run(project, *command.words)
            missing = [line for line in command.shown if not outcome.says(line)]
            assert (outcome.code, missing) == (command.code, []), f"{page.name}: {shlex.join(command.words)}"


def test_no_part_is_left_out():
    assert sorted([*TUTORIAL, WALKING_TUTORIAL, SEARCH_TUTORIAL]) == sorted((ROOT / "docs" / "tutorial").iterdir())


def test_following_the_tutorial(project):
    for page in TUTORIAL:
        follow(project, page, BLOCK.findall(page.read_text()))


WALKING_TEST_FILE, *WALKING_COMMANDS = BLOCK.findall(WALKING_TUTORIAL.read_text())


@pytest.mark.parametrize("number", [0, *map(slow, range(1, len(WALKING_COMMANDS)))])
def test_following_the_walking_tutorial(project, number):
    shutil.copytree(ROOT / "examples" / "locomotion", project.path, dirs_exist_ok=True)
    follow(project, WALKING_TUTORIAL, [WALKING_TEST_FILE, WALKING_COMMANDS[number]])


@pytest.mark.slow
def test_following_the_search_tutorial(project):
    example = ROOT / "examples" / "locomotion"
    shutil.copytree(example, project.path, dirs_exist_ok=True)
    follow(project, SEARCH_TUTORIAL, BLOCK.findall(SEARCH_TUTORIAL.read_text()))
    assert (project.path / "falls.json").read_text() == (example / "falls.json").read_text()
