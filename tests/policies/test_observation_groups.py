"""An export is given the observation groups of its actor, and never the critic's."""

import warnings

import pytest
import torch
from isaac_stand_in import lab

from pytest_policyeval import Checkpoint, PolicyEvalError, TensorTask, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:Isaac Lab shows the positions")


class Weighted(torch.nn.Module):
    """Its inputs have the weights 0.01, 0.02 and so on, so that their order shows."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("weights", 0.01 * torch.arange(1.0, size + 1)[:, None])

    def forward(self, obs):
        return obs @ self.weights


class WithExtra(Weighted):
    def forward(self, obs, extra):
        return torch.cat([obs, extra], dim=1) @ self.weights


class OnGroups(Weighted):
    def forward(self, groups: dict[str, torch.Tensor]):
        return groups["extra"] @ self.weights


def export(path, module, *inputs, names=("obs",)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        if path.suffix == ".onnx":
            torch.onnx.export(module, inputs, path, input_names=names, dynamo=False)
        elif path.suffix == ".pt2":
            torch.export.save(torch.export.export(module, inputs), path)
        else:
            torch.jit.script(module).save(str(path))
    return path


def write_config(run, text):
    (run / "params").mkdir()
    (run / "params" / "agent.yaml").write_text(text)


def returns(policy, *extra_groups):
    evaluation = evaluate(policy, TensorTask(lab(extra_groups=extra_groups)), episodes=4, trust=True, spot_check=False)
    return [row.total_reward for row in evaluation.episodes]


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt", "policy.pt2"])
def test_without_a_config_it_reads_the_policys_group(tmp_path, name):
    path = export(tmp_path / name, Weighted(1), torch.zeros(1, 1))
    assert returns(path) == pytest.approx(returns(lambda groups: 0.01 * groups["policy"]))
    with pytest.raises(PolicyEvalError, match=f"(?s)no config says which.*{name}.agent.yaml.*obs_groups"):
        returns(path, "extra")


@pytest.mark.parametrize("name", ["policy.onnx", "exported/policy.onnx", "exported/policy.pt"])
@pytest.mark.parametrize(
    "config",
    [
        "actor: {activation: elu}\npolicy: {}\nobs_groups: {actor: [extra, policy], critic: [critic]}",
        "policy: {activation: elu}\nobs_groups: {policy: [extra, policy]}",
        "student: {activation: elu}\nobs_groups: {student: [extra, policy], teacher: [policy, critic]}",
        "obs_groups: {actor: [extra, policy]}",
    ],
    ids=["rsl_rl 5", "rsl_rl 3", "student", "by hand"],
)
def test_it_reads_the_groups_of_its_run_in_order_and_is_clipped(tmp_path, name, config):
    path = export(tmp_path / name, Weighted(2), torch.zeros(1, 2))
    write_config(tmp_path, config + "\nclip_actions: 0.03")
    expected = returns(lambda groups: (0.01 * groups["extra"] + 0.02 * groups["policy"]).clip(-0.03, 0.03), "extra")
    assert returns(path, "extra") == pytest.approx(expected)


def test_a_run_that_lists_no_groups_has_rsl_rls_default(tmp_path):
    path = export(tmp_path / "policy.onnx", Weighted(1), torch.zeros(1, 1))
    write_config(tmp_path, "actor: {activation: elu}\nobs_groups: {}")
    assert returns(path, "extra") == pytest.approx(returns(lambda groups: 0.01 * groups["policy"]))


def test_an_export_whose_only_input_is_named_after_a_group_is_clipped_too(tmp_path):
    path = export(tmp_path / "policy.onnx", Weighted(1), torch.zeros(1, 1), names=("policy",))
    write_config(tmp_path, "clip_actions: 0.002")
    assert returns(path) == pytest.approx(returns(lambda groups: (0.01 * groups["policy"]).clip(-0.002, 0.002)))


def test_an_input_that_is_named_after_a_group_gets_it(tmp_path):
    path = export(tmp_path / "policy.onnx", WithExtra(2), torch.zeros(1, 1), torch.zeros(1, 1), names=("obs", "extra"))
    write_config(tmp_path, "obs_groups: {actor: [policy, extra]}")
    expected = returns(lambda groups: 0.01 * groups["policy"] + 0.02 * groups["extra"], "extra")
    assert returns(path, "extra") == pytest.approx(expected)


@pytest.mark.parametrize("name", ["policy.pt", "policy.pt2"])
def test_an_export_that_takes_a_dict_gets_every_group(tmp_path, name):
    groups = {group: torch.zeros(1, 1) for group in ("critic", "policy", "extra")}
    path = export(tmp_path / name, OnGroups(1), groups)
    assert returns(path, "extra") == pytest.approx(returns(lambda groups: 0.01 * groups["extra"], "extra"))


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt"])
def test_observe_chooses_instead(tmp_path, name):
    path = export(tmp_path / name, Weighted(1), torch.zeros(1, 1))
    checkpoint = Checkpoint(path, observe=lambda groups: groups["extra"])
    assert returns(checkpoint, "extra") == pytest.approx(returns(lambda groups: 0.01 * groups["extra"], "extra"))


def test_a_group_that_the_task_lacks_is_refused(tmp_path):
    path = export(tmp_path / "policy.onnx", Weighted(1), torch.zeros(1, 1))
    write_config(tmp_path, "obs_groups: {actor: [actor]}")
    with pytest.raises(PolicyEvalError, match="reads the observation groups 'actor', but the task gives 'critic'"):
        returns(path)
