"""Evaluation inside a training loop."""

import csv
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from harness import environment
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from toys import Slider

from pytest_policyeval import GateFailed, GymTask, Monitor, PolicyEvalError, SB3Callback, evaluate


def forward(episode):
    episode.check("forward", episode.final["v"] > 0)


def test_training_with_evaluation_ends_with_the_same_weights():
    def train(evaluating):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(6):
            inputs = torch.randn(16, 2) + np.random.rand() + random.random()
            model(inputs).square().mean().backward()
            if evaluating:
                evaluate(model, Slider(), rules=[forward], episodes=5, compare=lambda o: torch.rand(len(o), 1))
            optimizer.step()
        return model.state_dict(), torch.get_num_threads(), torch.is_grad_enabled()

    (plain, *state), (evaluated, *same_state) = train(False), train(True)
    assert all(torch.equal(plain[name], evaluated[name]) for name in plain)
    assert state == same_state


class Descends(torch.nn.Module):
    """Acts along the gradient of an energy, as a guided or energy-based policy does."""

    def __init__(self, asks):
        super().__init__()
        self.asks = asks

    def forward(self, observation):
        with torch.set_grad_enabled(self.asks or torch.is_grad_enabled()):
            observation.requires_grad_()
            return -torch.autograd.grad((observation[:, 0] - 2).square().sum(), observation)[0][:, :1]


@pytest.mark.parametrize("asks", [True, False])
def test_a_policy_may_use_autograd_even_under_inference_mode(asks):
    with torch.inference_mode():
        assert evaluate(Descends(asks), Slider(), rules=[forward], episodes=4).success.count == 4


def test_gates_and_reports_work_without_pytest(project):
    result = evaluate("random", Slider(), rules=forward, episodes=30, out=project.results, record=1)
    assert project.evaluation()["result"]["succeeded"] == result.success.count
    assert (project.results / project.evaluation()["recordings"][0]["files"]["mcap"]).exists()
    with pytest.raises(GateFailed, match="the gate is 100%"):
        result.require_success(1)


RANKS = """
import json, sys, torch, torch.distributed as dist
from toys import Slider
from pytest_policyeval import PolicyEvalError, evaluate

def forward(episode):
    judged.append(episode.number)
    episode.check("forward", episode.final["v"] > 0)

def breaks(episode):
    assert 1 / (episode.number < 2)

rank, size, judged = int(sys.argv[1]), int(sys.argv[2]), []
torch.manual_seed(1)
model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
if size > 1:
    dist.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(model)
# As after a training step, each rank has its own batch-norm statistics.
getattr(model, "module", model)[1].running_mean += rank
rows = [repr(evaluate(model, Slider(), rules=[forward], episodes=n, batch=2).episodes) for n in (1, 3, 100)]
behind_a_function = evaluate(lambda o: model(torch.as_tensor(o).float()), Slider(), episodes=6, batch=2)
rows.append(repr(behind_a_function.episodes))
try:
    evaluate(model, Slider(), rules=[breaks], episodes=4, batch=2)
except PolicyEvalError as error:
    own_mean = getattr(model, "module", model)[1].running_mean[0].item()
    print(json.dumps({"rows": rows, "judged": len(judged), "error": str(error), "mean": own_mean}))
if size > 1:
    dist.destroy_process_group()
"""


def test_two_gloo_ranks_give_the_single_process_result(project):
    project.write("ranks.py", RANKS)
    store, variables = (project.path / "store").as_uri(), environment(GLOO_SOCKET_IFNAME="lo")
    processes = [
        subprocess.Popen(
            [sys.executable, "ranks.py", *place, store], cwd=project.path, env=variables, stdout=subprocess.PIPE
        )
        for place in (("0", "1"), ("0", "2"), ("1", "2"))
    ]
    alone, first, second = (json.loads(process.communicate(timeout=200)[0]) for process in processes)
    assert first["rows"] == second["rows"] == alone["rows"]
    assert (alone["judged"], first["judged"], second["judged"]) == (104, 1 + 2 + 50, 0 + 1 + 50)
    assert first["error"] == second["error"]
    assert "on rank 1, the rule breaks broke on episode 2" in first["error"]
    assert (first["mean"], second["mean"]) == (0, 1)


def test_monitor_keeps_the_best_and_runs_out_of_patience():
    monitor = Monitor("val/loss", patience=2, min_delta=0.1)
    seen = [
        (monitor.update({"val": {"loss": loss}}), monitor.should_stop)
        for loss in (3, 2, 1.95, torch.tensor(1.5), 9, 1.45)
    ]
    assert seen == [(True, False), (True, False), (False, False), (True, False), (False, False), (False, True)]
    assert monitor.best == 1.5


def test_monitor_reads_evaluations():
    monitor = Monitor("eval/success_rate", mode="max")
    assert monitor.update(evaluate(lambda o: abs(o[:, :1]), Slider(), rules=[forward], episodes=4))
    assert not monitor.update({"eval/success_rate": 0.99})
    assert monitor.best == 1


def test_a_rules_metric_cannot_stand_in_for_the_success_rate():
    def never(episode):
        episode.metric("success_rate", 0.75)
        episode.check("never", False)

    monitor = Monitor("eval/success_rate", mode="max")
    monitor.update(evaluate("noop", Slider(), rules=[never], episodes=4))
    assert monitor.best == 0


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Monitor("val/loss").update({"val/loss": float("nan")}), "val/loss is nan"),
        (lambda: Monitor("val/loss").update({"val/loss": -float("inf")}), "val/loss is -inf"),
        (lambda: Monitor("val/loss").update({"train/loss": 1}), "There are: 'train/loss'"),
        (lambda: Monitor("loss"), "SPLIT/NAME"),
        (lambda: Monitor("eval/success_rate"), 'Pass mode="max"'),
    ],
)
def test_monitor_refuses(act, message):
    with pytest.raises(PolicyEvalError, match=message):
        act()


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (sb3.PPO, {"n_steps": 32, "batch_size": 32, "learning_rate": 0.02}),
        (sb3.SAC, {"learning_starts": 32, "batch_size": 8, "use_sde": True, "policy_kwargs": {"net_arch": [16]}}),
    ],
)
def test_the_sb3_callback_logs_keeps_the_best_and_leaves_training_alone(tmp_path, algorithm, settings):
    task = GymTask("Pendulum-v1", max_steps=20)

    def calm(episode):
        episode.check("calm", episode.total_reward > -125)

    def train(callback):
        model = algorithm("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0)), seed=0, **settings)
        model.set_logger(configure(str(tmp_path), ["csv"]))
        return model.learn(256, callback=callback).policy.state_dict()

    plain = train(None)
    evaluated = train(SB3Callback(task, rules=[calm], every=63, best_path=tmp_path / "run/best_model", episodes=30))
    assert all(torch.equal(plain[name], evaluated[name]) for name in plain)
    with open(tmp_path / "progress.csv") as file:
        logged = [row for row in csv.DictReader(file) if row["eval/success_rate"]]
    assert [(row["time/total_timesteps"], row["eval/ep_len_mean"]) for row in logged] == [
        (steps, "20.0") for steps in ("64", "126", "190", "252")
    ]
    best = max(logged, key=lambda row: float(row["eval/success_rate"]))
    kept = evaluate(f"{tmp_path}/run:best", task, rules=[calm], episodes=30, seed=1)
    assert kept.success.rate == float(best["eval/success_rate"])
    assert kept.metrics["total_reward"].mean == pytest.approx(float(best["eval/mean_reward"]))
    assert (tmp_path / "run/best_model.zip.stamp.json").exists()


def test_the_sb3_callback_logs_the_safe_rate_and_records_the_same_starts(tmp_path):
    # Whatever the policy does, the episodes of even seeds violate their margin.
    task = GymTask("CartPole-v1", max_steps=3, margins=lambda env, info: env.np_random_seed % 2 - 0.5)
    model = sb3.A2C("MlpPolicy", "CartPole-v1", seed=0)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    options = {"record_every": 20, "record_path": tmp_path / "films", "record": 2, "episodes": 5}
    model.learn(40, callback=SB3Callback(task, every=10, **options))
    with open(tmp_path / "progress.csv") as file:
        assert [row["eval/safe_rate"] for row in csv.DictReader(file) if row["eval/safe_rate"]] == ["0.4"] * 4
    recorded = {}
    for folder in (tmp_path / "films").iterdir():
        with open(folder / "episodes.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["recording"].endswith(".mcap")]
        assert all((folder / row["recording"]).is_file() for row in rows)
        recorded[folder.name] = [(row["episode"], row["start"]) for row in rows]
    assert sorted(recorded) == ["step-20", "step-40"]
    assert recorded["step-20"] == recorded["step-40"]
    assert [episode for episode, _ in recorded["step-20"]] == ["0", "1"]
