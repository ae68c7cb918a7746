"""Input past a limit in docs/limits.md is refused, before the work that it would cost."""

import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import gymnasium
import pytest
from harness import ROOT
from toys import Counter, Slider, solves_70, survives

from pytest_policyeval import GymTask, PolicyEvalError, TensorTask, evaluate, load_policy, vary
from pytest_policyeval.base import validation as limits
from pytest_policyeval.plugin.options import read_settings
from pytest_policyeval.policies.references import candidates
from pytest_policyeval.schema import origin
from pytest_policyeval.schema.cases import file as cases_file
from pytest_policyeval.schema.conditions import built_in, declared, sweep

OTHER_LIMITS = (built_in, candidates, cases_file, declared, origin, sweep)


def never_called(observation):
    raise AssertionError("an episode was simulated")


def test_the_reference_states_every_limit():
    table = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8").partition("\n## ")[0]
    stated = re.findall(r"\d[\d,]*\d(?: GiB)?|\d GiB", table)
    constants = [pair for module in (limits, *OTHER_LIMITS) for pair in vars(module).items()]
    for name, value in constants:
        if name.startswith("MAX_"):
            assert (f"{value >> 30} GiB" if name.endswith("BYTES") else f"{value:,}") in stated, name


@pytest.mark.parametrize(
    ("keyword", "most"),
    [("episodes", 10_000_000), ("batch", 65_536), ("record", 10_000), ("threads", 1_024), ("seed", 4_294_967_295)],
)
def test_one_past_a_limit_is_refused_as_a_keyword_and_as_a_flag(pytestconfig, monkeypatch, keyword, most):
    with pytest.raises(PolicyEvalError, match=f"{keyword} must be a whole number from . to {most:,}, not {most + 1}"):
        evaluate(never_called, Slider(), **{keyword: most + 1})
    monkeypatch.setattr(pytestconfig.option, f"policyeval_{keyword}", str(most))
    assert read_settings(pytestconfig).get(keyword) == most
    monkeypatch.setattr(pytestconfig.option, f"policyeval_{keyword}", str(most + 1))
    with pytest.raises(PolicyEvalError, match=f"--(policy-)?{keyword} must be a whole number from . to {most:,}"):
        read_settings(pytestconfig)


def many_cases(count, seeds=1):
    cases = [{"name": f"c{number}", "evaluation": "Slider", "seeds": list(range(seeds))} for number in range(count)]
    Path("cases.json").write_text(json.dumps({"cases_version": 1, "cases": cases}))
    return {"cases": "cases.json"}


def many_checkpoints(count, keyword):
    """They are empty, so the message shows that none was opened."""
    Path("run").mkdir()
    for step in range(count):
        Path(f"run/step{step}.ckpt").touch()
    return {"policy": None, keyword: "run"}


DELAY = {"conditions": {"delay": vary.ActionDelay(0, 1)}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"conditions": {f"c{n}": vary.Real(0, 1) for n in range(101)}}, "101 conditions, and the most is 100"),
        (lambda: {**DELAY, "set": {"delay": 1001}}, "from 0 to 1,000, not 1001"),
        (lambda: {**DELAY, "sweep": "delay=0:9:1001"}, "COUNT .* from 2 to 1,000, not 1001"),
        (lambda: {**DELAY, "sweep": "delay=0:9:10", "episodes": 1_000_001}, "from 1 to 1,000,000, not 1000001"),
        (lambda: {**DELAY, "search": 1_000_001}, "from 1 to 1,000,000, not 1000001"),
        (lambda: many_cases(1001), "1,001 cases, and the most is 1,000"),
        (lambda: many_cases(1, seeds=1025), "from 1 to 1,024, not 1025"),
        (lambda: many_checkpoints(1001, "select"), "1,001 checkpoints .* from 2 to 1,000"),
        (lambda: many_checkpoints(1001, "bisect"), "1,001 checkpoints .* from 2 to 1,000"),
        (lambda: {**many_checkpoints(2, "select"), "budget": 10_000_001}, "from 1 to 10,000,000, not 10000001"),
        (lambda: {"tag": {f"t{n}": n for n in range(101)}}, "101 tags, and the most is 100"),
    ],
)
def test_too_many_conditions_values_cases_or_checkpoints(options, message):
    with pytest.raises(PolicyEvalError, match=message):
        evaluate(**{"policy": never_called, "task": Slider(), "rules": survives, **options()})


def test_a_marker_past_a_limit_is_refused_before_its_items_are_made(project):
    marker = "pytestmark = pytest.mark.policyeval(task='CartPole-v1', episodes=10**12)"
    project.write("test_eval.py", "import pytest", marker, "def test_gate(evaluation): pass")
    run = project.run("--policy=noop")
    assert (run.code, run.says("from 1 to 10,000,000")) == (2, True)


@pytest.mark.parametrize(
    "task",
    [
        lambda: type("Long", (Slider,), {"time_limit": 100_000.1})(),
        lambda: type("Fine", (Slider,), {"substeps": 1_000_001})(),
        lambda: GymTask(Counter, max_steps=1_000_001),
        lambda: GymTask(lambda: gymnasium.wrappers.TimeLimit(Counter(), 1_000_001)),
        lambda: TensorTask(never_called, max_steps=1_000_001),
    ],
    ids=["time_limit", "substeps", "max_steps", "the environment's own", "TensorTask"],
)
def test_too_many_steps(task):
    with pytest.raises(PolicyEvalError, match=r"(the most is|from 1 to) 1,000,000"):
        evaluate(never_called, task())


def test_an_environment_that_never_ends(monkeypatch):
    class Endless(Counter):
        def outcome(self, action):
            return 0.0, False, False, {}

    monkeypatch.setattr("pytest_policyeval.tasks.gymnasium.simulation.MAX_STEPS_WITHOUT_LIMIT", 50)
    with pytest.raises(PolicyEvalError, match=r"has not ended after 50 steps\. Give GymTask a max_steps"):
        evaluate("noop", GymTask(Endless), episodes=1, batch=1)


@pytest.mark.parametrize("kind", ["check", "metric"])
def test_checks_and_metrics_in_one_episode(kind):
    def making(count):
        def rule(episode):
            for number in range(count):
                getattr(episode, kind)(f"number {number}", True)

        return evaluate(solves_70, Slider(), rules=rule, episodes=1, batch=1)

    assert making(1000).success.count == 1
    with pytest.raises(PolicyEvalError, match="1,000"):
        making(1001)


def test_names_that_change_with_the_episode_are_refused_long_before_the_last_one():
    judged = []

    def rule(episode):
        judged.append(episode.number)
        for number in range(200):
            episode.check(f"{episode.number} {number}", True)

    with pytest.raises(PolicyEvalError, match="over 10,000 different names"):
        evaluate(solves_70, Slider(), rules=rule, episodes=100_000)
    assert len(judged) == 64


def archive(members, huge=None):
    """A zip in which the member `huge` is said to unpack to 300 GiB."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(name, data)
        if huge:
            file.getinfo(huge).file_size = 300 * 2**30
    return content.getvalue()


TORCH_SAVE = archive({"a/data.pkl": "", "a/data/0": ""}, "a/data/0")
SB3 = {"data": '{"policy_class": null}', "_stable_baselines3_version": "2.4.0", "policy.pth": ""}
ARCHIVES = {
    "torch.save, as of Lightning and rsl_rl": TORCH_SAVE,
    "TorchScript": archive({"a/data.pkl": "", "a/constants.pkl": ""}, "a/data.pkl"),
    "torch.export": archive({"a/archive_format": "pt2", "a/data/weights/0": ""}, "a/data/weights/0"),
    "Stable-Baselines3": archive(SB3, "data"),
    "the weights inside Stable-Baselines3's": archive(SB3 | {"policy.pth": TORCH_SAVE}),
}


@pytest.mark.parametrize("kind", ARCHIVES)
@pytest.mark.parametrize("options", ["", ",load=test_limits:reads"])
def test_an_archive_that_unpacks_to_too_much(kind, options):
    Path("policy.bin").write_bytes(ARCHIVES[kind])
    with pytest.raises(PolicyEvalError, match="unpacks to 300 GiB; the most is 256 GiB"):
        load_policy(f"policy.bin{options}", Slider(), trust=True)


def reads(file):
    return file.state_dict()


def test_choosing_from_a_run_unpacks_no_such_archive():
    Path("run").mkdir()
    for step, huge in ((1, None), (2, "a/data.pkl")):
        state = pickle.dumps({"pytorch-lightning_version": "2.5", "global_step": step})
        Path(f"run/{step}.ckpt").write_bytes(archive({"a/data.pkl": state}, huge))
    with pytest.raises(PolicyEvalError, match=r"'2\.ckpt' in .* may be the newest checkpoint, but is damaged"):
        load_policy("run:latest", Slider())
